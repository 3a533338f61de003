"""Modules:

- `winloaders.cache.attributes_read`: The attributes that a function reads from each of its variables
- `winloaders.cache.bytes_read`: The OS's count of the bytes that were read, which native code can't hide from
- `winloaders.cache.cached`: `@cached`: keep a function's results on disk
- `winloaders.cache.code_run`: Code that a call ran and that its key lacks, and whether it has been edited since
- `winloaders.cache.file_lock`: A lock between processes, which ends with its holder
- `winloaders.cache.files_read`: The files that a call opens, looks for or names, and the bytes that they explain
- `winloaders.cache.key`: The key of a cached call: a hash of its code and values that is the same in every process
- `winloaders.cache.memoised_helpers`: `lru_cache` and `per_worker`, which read their files only once
- `winloaders.cache.native_calls`: How the path in `cv2.imread(f"{n}.png")` is seen
- `winloaders.cache.observing`: Watch a running call for its inputs, and for the user's code that it runs
- `winloaders.cache.store`: The cache's files on disk: their folder, their size limit, and what is dropped first
- `winloaders.core.check.differences`: Gather the evidence of why a worker's items differ from the main process's
- `winloaders.core.check.first_items`: Compare workers with the main process before their batches are used
- `winloaders.core.check.judging`: From fingerprints to a verdict
- `winloaders.core.check.limits`: How many items the check compares, and how long it waits
- `winloaders.core.check.sampling`: What speaks against handing out a worker's reply
- `winloaders.core.check.verdicts`: The three ways in which work on a snapshot ends, and what a loader remembers of them
- `winloaders.core.epoch.order`: The samplers' generators, numbers and lists of indices
- `winloaders.core.epoch.pinning`: `pin_memory=True`, off the training thread
- `winloaders.core.epoch.prefetch`: Keep the workers a few tasks ahead, and take their results in order
- `winloaders.core.epoch.samplers`: May the next indices be drawn before the loop asks for them?
- `winloaders.core.epoch.scheduler`: Ordered delivery, bounded prefetch and fallback, for every strategy
- `winloaders.core.epoch.seeds`: An epoch's seeds, which follow the program's own seeding
- `winloaders.core.epoch.stalls`: Say which item the main process is stuck on
- `winloaders.core.inspection.bulk`: Long containers that hold only data
- `winloaders.core.inspection.contents`: Is a long container exactly as it was, to any depth?
- `winloaders.core.inspection.digest`: Are two values the same?
- `winloaders.core.inspection.graph`: Everything that a job can reach, and the path to any of it
- `winloaders.core.inspection.paths`: Name an object of a job as the user would write it
- `winloaders.core.inspection.tensors`: Read and write a tensor's memory, and leave the tensor as it is
- `winloaders.core.inspection.user_code`: Which code is the user's, and which names it reads
- `winloaders.core.job.breakpoints`: A worker passes them, and the main process stops at them
- `winloaders.core.job.clock`: When the program began, and when its latest epoch did
- `winloaders.core.job.error_policy`: The two hooks by which a feature can leave it out
- `winloaders.core.job.file_access`: The files that items read, and those that they write
- `winloaders.core.job.job`: What a loader hands to the core: a job that makes items, and tasks that name some
- `winloaders.core.job.shortcuts`: The shortcuts that the item being made may take
- `winloaders.core.job.thread_rng`: Give one thread its own global generators
- `winloaders.core.loader_copy`: Make extra items without touching the user's pipeline
- `winloaders.core.pickling.handles`: Open files, archives and databases are opened again in each worker
- `winloaders.core.pickling.lazy_handles`: Let each worker open again a handle that the first item opens
- `winloaders.core.pickling.native_objects`: The parts of a job whose state no snapshot holds
- `winloaders.core.pickling.pickler`: How a job is pickled, with the objects that pickle gets wrong
- `winloaders.core.pickling.shared_objects`: What `multiprocessing` and torch share between processes stays shared
- `winloaders.core.pickling.stand_ins`: An object that takes the place of one that can't be sent, and shows any use
- `winloaders.core.planning.causes`: What sets the strategies apart, and the messages that say why one is ruled out
- `winloaders.core.planning.commit`: How many workers fit in free memory, and under Windows' commit limit
- `winloaders.core.planning.count_revisions`: Revise the number of workers as facts come in
- `winloaders.core.system.accelerator`: Whichever GPU torch has: CUDA, ROCm, Intel's XPU or Apple's MPS
- `winloaders.core.system.file_versions`: Tell whether a file has changed, without reading it
- `winloaders.core.system.frames`: Where each thread is
- `winloaders.core.system.heap`: Keep a worker's memory from one batch to the next
- `winloaders.core.system.interrupts`: Blocks that Ctrl-C can't cut in two
- `winloaders.core.system.launch`: Starting a process on each OS
- `winloaders.core.system.light_imports`: Leave out of a worker what items hardly ever use
- `winloaders.core.system.priority`: Let a worker import its libraries on idle time alone
- `winloaders.core.system.shared_memory`: Blocks that no crash can leave behind
- `winloaders.core.system.sockets`: Has this process opened a connection that a forked worker would share?
- `winloaders.core.system.versions`: Which versions work together, and the commands that install them
- `winloaders.core.usage`: How a loader has really loaded, for its `plan` and for the summary of a program
- `winloaders.core.workers.executor`: The interface that spawn, fork and threads share
- `winloaders.core.workers.fork`: Copies of the main process, made at the start of each epoch
- `winloaders.core.workers.pool`: Workers, the threads that own them, and their queues of requests
- `winloaders.core.workers.spawn.persistent`: Workers with state keep their job until the main process changes it
- `winloaders.core.workers.spawn.send`: A snapshot of a job that a spawned worker can open
- `winloaders.core.workers.spawn.unsendable`: Give each part that can't be pickled a stand-in, and word the warning if an item needs it
- `winloaders.core.workers.supervisor`: Wait for a batch from the workers, with `timeout=`, and report a stall
- `winloaders.core.workers.threads.copies`: Each thread gets its own transforms, and a lock guards what they must share
- `winloaders.core.workers.threads.devices`: Keep threads away from a device that only one may use
- `winloaders.core.workers.threads.guarded`: Hold the lock while an item uses a shared object, and not for the whole item
- `winloaders.core.workers.threads.lock`: One lock for whatever threads can't use at once
- `winloaders.core.workers.threads.shared_state`: Who writes to the objects that a job and its copies have in common
- `winloaders.core.workers.transport`: How a batch gets from a worker to the main process
- `winloaders.core.workers.worker_loop`: The loop that a forked or spawned process runs
- `winloaders.core.writes.changes`: End work on a snapshot that the program's writes have outdated
- `winloaders.core.writes.detector`: What has changed in a job since it was last compared
- `winloaders.core.writes.hiding`: Hide from workers a variable that the loop keeps changing, and that no item reads
- `winloaders.core.writes.main_process`: Tell the program's writes from those of the items that the main process makes
- `winloaders.core.writes.ownership`: Which objects of a job are watched for writes, and whose each is
- `winloaders.core.writes.places`: The objects of a job that can be written to, and what has changed in one
- `winloaders.core.writes.rows`: Has an array or a long container changed, as a whole or in some rows?
- `winloaders.features`: Every place where a loader calls into a feature
- `winloaders.for_fastai.epoch`: From the indices that fastai has drawn to batches
- `winloaders.for_fastai.job`: A fastai loader's `do_item` and `do_batch`, as a job
- `winloaders.for_fastai.loader`: `WinDL`, and converting any fastai loader to it
- `winloaders.for_fastai.tokenizing`: fastai's text set-up, on the engine
- `winloaders.for_torch.feature_methods`: `state_dict`, `load_state_dict` and `benchmark_workers`
- `winloaders.for_torch.frameworks`: What Lightning, accelerate, Hugging Face and MONAI need from a loader
- `winloaders.for_torch.iterator`: A torch loader's iterator: one epoch, in the order that torch would give
- `winloaders.for_torch.own_iterator`: A subclass that builds its own iterator, such as torchdata's, keeps that and its workers
- `winloaders.for_torch.seeders`: Recognise a framework's `worker_init_fn`, which only seeds, and needn't run
- `winloaders.for_torch.stateful_job`: A stream, or a dataset with a `worker_init_fn`
- `winloaders.for_torch.stateful_workers`: Let workers that have state of their own take turns, as in torch
- `winloaders.images.any_dataset`: The two image options, for whatever code makes an item
- `winloaders.images.decoding`: Read an image file of any format: in full, reduced, or from the store
- `winloaders.images.fastai_columns`: The last step of each column of a fastai dataset
- `winloaders.images.fastai_image`: A fastai image that crops and resizes itself with less work
- `winloaders.images.fastai_steps`: A fastai image pipeline, run with shortcuts
- `winloaders.images.lazy`: Pillow's own image, whose pixels are made when something uses them
- `winloaders.images.loading`: What an open image file does in place of decoding itself
- `winloaders.images.opencv`: `cv2.imread` and `cv2.imdecode`, from the store
- `winloaders.images.resizing`: Crop and resize pixels with less work
- `winloaders.images.stored`: What `cache_images` keeps of a file
- `winloaders.images.unpatched`: Has anyone patched the code of fastai's that a shortcut would replace?
- `winloaders.images.views`: A crop, a turn and a change of mode that haven't been carried out yet
- `winloaders.images.whole_jpeg`: Will a JPEG decode without an error? Tell without decoding it
- `winloaders.portable`: A `pickle_module` for exports that move between Windows and other systems
- `winloaders.profiling.callback`: `LoaderStatsCallback`: how long a fit waits for data, and for which stage
- `winloaders.profiling.fastai_timing`: Opening an item, and each of its item and batch transforms
- `winloaders.profiling.torch_timing`: Opening an item, and each transform of its `Compose`
- `winloaders.resume.callback`: `ResumeCallback`: its arguments, and when it saves
- `winloaders.resume.checkpoint`: The checkpoint's files: their format, and writing and reading them safely
- `winloaders.resume.experiment`: What a fit starts from, and how that differs from a saved one's
- `winloaders.resume.fastai_order`: Resume a fastai loader: draw its order again, and pass over the items that were handed out
- `winloaders.resume.fit`: One fit: skipped, resumed or trained, and saved as it goes
- `winloaders.resume.format_1`: Read a checkpoint of format 1 as one of today's
- `winloaders.resume.memory`: The attributes that a fit has changed
- `winloaders.resume.outputs`: Keep the models and logs that a fit has written as it left them
- `winloaders.resume.plain_data`: Values in the types that a checkpoint can hold, and back again
- `winloaders.resume.position`: Where a loader is in its epoch, and how to get back there
- `winloaders.resume.restoring`: Put a save on the Learner, and undo that if it doesn't hold
- `winloaders.resume.run_of_fits`: Which entry of the checkpoint a fit is
- `winloaders.resume.saving`: Take and write a save of a running fit
- `winloaders.resume.sketch`: A hash that forgives the last bits of floats
- `winloaders.resume.streams`: A stream's state after each batch, without copying a large one each time
- `winloaders.resume.torch_order`: Resume a torch loader: draw its order again, and pass over the batches that were handed out
- `winloaders.resume.trial`: Fixed items through the pipeline, the model and the loss, under a fixed seed
- `winloaders.run.at_start`: Send a script's locks and queues, and what its guard has set, as a process starts
- `winloaders.run.by_value`: Pickle what a spawned process can't find by name
- `winloaders.run.enable`: `winloaders.enable()` for code that you don't want to change
- `winloaders.run.library_state`: Carry the seeds and the logging set-up to a spawned process
- `winloaders.run.module_settings`: Carry a changed variable of the user's modules to a spawned process
- `winloaders.run.own_processes`: Mend spawn in `multiprocessing`, for every process that the program starts
- `winloaders.run.patch_torch`: What the patched methods of torch's `DataLoader` do
- `winloaders.run.patching`: What `enable` has changed in other libraries, and the planners of their loaders
- `winloaders.run.program`: `winloaders run`, and `%load_ext winloaders`
- `winloaders.run.rebuilding`: What a process does with the functions and classes that it is sent by value
- `winloaders.run.script`: Whether a spawned process may run the script again, and which of its names it then has
- `winloaders.run.summary`: The summary that `winloaders run` prints: what each loader has used
- `winloaders.run.unsendable`: Add the path of the object at fault to a pickling error of `multiprocessing`
- `winloaders.skipping.broken_files`: Find the file behind an item's error, and whether it is `unreadable`
- `winloaders.skipping.policy`: Which errors are tolerated, and what becomes of a batch that has lost items
- `winloaders.skipping.skips`: Count the items that were left out, up to the limit, and list them as `dl.skipped`"""

# AUTOGENERATED! DO NOT EDIT! File to edit: ../nbs/api/package.ipynb.

# %% auto #0
__all__ = []

# %% ../nbs/api/package.ipynb #bbbf4a53
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from winloaders import portable as portable
    from winloaders.cache.cached import cached
    from winloaders.core.planning.plan import WorkerPlan
    from winloaders.core.workers.strategies import shutdown as shutdown
    from winloaders.diagnosis import doctor as doctor
    from winloaders.errors import WorkerError, WorkerFallbackWarning
    from winloaders.for_fastai.auto_workers import AutoWorkersCallback
    from winloaders.for_fastai.dataloaders import WinDataLoaders
    from winloaders.for_fastai.factories import (
        WinCollabDataLoaders,
        WinImageDataLoaders,
        WinSegmentationDataLoaders,
        WinTabularDataLoaders,
        WinTextDataLoaders,
    )
    from winloaders.for_fastai.loader import WinDL
    from winloaders.for_torch.loader import WinTorchDL
    from winloaders.profiling.callback import LoaderStatsCallback
    from winloaders.registry import on_worker_start, per_worker, register
    from winloaders.resume.callback import ResumeCallback
    from winloaders.run.enable import disable as disable
    from winloaders.run.enable import enable as enable

# %% ../nbs/api/package.ipynb #4251e788
__version__ = "0.1.0"
__all__ = [
    "WinDL",
    "WinDataLoaders",
    "WinImageDataLoaders",
    "WinSegmentationDataLoaders",
    "WinTextDataLoaders",
    "WinTabularDataLoaders",
    "WinCollabDataLoaders",
    "WinTorchDL",
    "AutoWorkersCallback",
    "LoaderStatsCallback",
    "ResumeCallback",
    "register",
    "per_worker",
    "on_worker_start",
    "cached",
    "WorkerPlan",
    "WorkerFallbackWarning",
    "WorkerError",
]
_NOT_IN_STAR = ["enable", "disable", "shutdown", "doctor", "load_ipython_extension", "unload_ipython_extension"]


def _home_without_fastai(name: str) -> ModuleType | None:
    "The module that defines the public `name`, unless that needs fastai."
    match name:
        case "WorkerError" | "WorkerFallbackWarning":
            import winloaders.errors

            return winloaders.errors
        case "register" | "per_worker" | "on_worker_start":
            import winloaders.registry

            return winloaders.registry
        case "WorkerPlan":
            import winloaders.core.planning.plan

            return winloaders.core.planning.plan
        case "shutdown":
            import winloaders.core.workers.strategies

            return winloaders.core.workers.strategies
        case "WinTorchDL":
            import winloaders.for_torch.loader

            return winloaders.for_torch.loader
        case "cached":
            import winloaders.cache.cached

            return winloaders.cache.cached
        case "enable" | "disable":
            import winloaders.run.enable

            return winloaders.run.enable
        case "load_ipython_extension" | "unload_ipython_extension":
            import winloaders.run.program

            return winloaders.run.program
    return None


def _home_with_fastai(name: str) -> ModuleType:
    match name:
        case "WinDL":
            import winloaders.for_fastai.loader

            return winloaders.for_fastai.loader
        case "WinDataLoaders":
            import winloaders.for_fastai.dataloaders

            return winloaders.for_fastai.dataloaders
        case "AutoWorkersCallback":
            import winloaders.for_fastai.auto_workers

            return winloaders.for_fastai.auto_workers
        case "LoaderStatsCallback":
            import winloaders.profiling.callback

            return winloaders.profiling.callback
        case "ResumeCallback":
            import winloaders.resume.callback

            return winloaders.resume.callback
        case _:
            import winloaders.for_fastai.factories

            return winloaders.for_fastai.factories


def __getattr__(name: str) -> Any:
    if name == "portable":
        import winloaders.portable

        return winloaders.portable
    if name == "doctor":  # which reports wrong versions itself
        from winloaders.diagnosis import doctor

        return doctor
    if name not in __all__ and name not in _NOT_IN_STAR:
        raise AttributeError(f"module 'winloaders' has no attribute {name!r}")
    from winloaders.core.system.versions import importing_fastai, require

    require("torch")
    home = _home_without_fastai(name)
    if home is None:
        with importing_fastai():
            home = _home_with_fastai(name)
    globals()[name] = getattr(home, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_NOT_IN_STAR, "portable", "__version__"]

# %% ../nbs/api/package.ipynb #6329d56c
_MOVED = {
    "winloaders.loaders": "winloaders.for_fastai.loader",
    "winloaders.torch_loader": "winloaders.for_torch.loader",
    "winloaders.dataloaders": "winloaders.for_fastai.dataloaders",
    "winloaders.applications": "winloaders.for_fastai.factories",
    "winloaders.callbacks": "winloaders.for_fastai.auto_workers",
    "winloaders.resuming": "winloaders.resume.callback",
    "winloaders.caching": "winloaders.cache.cached",
    "winloaders.patching": "winloaders.run.patching",  # in an export that was made under `enable()`
    # A pickled function of the user's names those that it calls, and results can be pickled too.
    "winloaders.switch": "winloaders.run.enable",
    "winloaders.executors": "winloaders.core.workers.strategies",
    "winloaders.planning": "winloaders.core.planning.plan",
    "winloaders.planning.plan": "winloaders.core.planning.plan",
    "winloaders.tuning": "winloaders.profiling.benchmark",
    "winloaders.engine": "winloaders.core",
    "winloaders.engine.skipping": "winloaders.skipping.skips",
}


class _MovedModules:
    "An import finder and loader for the modules in `_MOVED`. Each is empty, and looks its names up elsewhere."

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        "Python makes an ordinary one."

    def exec_module(self, module: ModuleType) -> None:
        def look_up(name: str) -> Any:
            if name.startswith("__"):  # as tools ask of every module
                raise AttributeError(name)
            return getattr(import_module("winloaders" if name in __all__ else _MOVED[module.__name__]), name)

        vars(module)["__getattr__"] = look_up


sys.meta_path.insert(0, _MovedModules())  # ahead of any empty folder that an upgrade has left behind
