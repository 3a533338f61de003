"""Only what the items use has to reach a worker, and what is shared between processes stays shared."""

import functools
import hashlib
import importlib
import itertools
import mmap
import multiprocessing
import os
import queue
import sys
import threading
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
import torch
from support import PROCESSES, Items, started, values

from winloaders import WinTorchDL, WorkerFallbackWarning, shutdown
from winloaders.core.inspection import user_code
from winloaders.core.inspection.graph import ObjectGraph
from winloaders.core.job.runner import EpochSettings
from winloaders.core.workers.spawn.send import PickledJob, StandInUse
from winloaders.for_torch.job import TorchJob

SPAWN = multiprocessing.get_context("spawn")


def spawned(data, **options):
    return WinTorchDL(data, 4, **{"strategy": "spawn", "num_workers": 2, **options})


class Trainer:
    def __init__(self):
        self.model = torch.nn.Linear(2, 2, device="meta")
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.optimizer.state[self.model.weight] = {"step": 1}
        self.log, self.steps, self.core = queue.Queue(), (step for step in range(9)), hashlib.blake2b()
        self.uploader, self.scale = threading.Thread(), 2

    def collate(self, items):
        return self.scale * torch.tensor(items)


@pytest.mark.core
@pytest.mark.parametrize("strategy", ["auto", "spawn"])
def test_parts_that_no_item_uses_stay_behind(strategy, witness):
    dl = spawned(Items(witness), collate_fn=Trainer().collate, strategy=strategy, timeout=200)
    for _ in range(2):
        assert values(dl) == list(range(0, 128, 2))
        witness.confirm("spawn")


def swallowed(core):
    try:
        return core.digest_size
    except BaseException:
        return -1


USES = {
    "an attribute": lambda core: core.digest_size,
    "truth": lambda core: 64 if core else -1,
    "a comparison": lambda core: -1 if core == 0 else 64,
    "its class": lambda core: 64 if isinstance(core, hashlib.blake2b) else -1,
    "inside a bare except": swallowed,
}


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, 50])
@pytest.mark.parametrize("use", USES)
def test_a_part_that_an_item_uses_ends_on_threads(use, first, witness):
    core, read = hashlib.blake2b(), USES[use]
    dl = started(spawned(Items(lambda index: witness(read(core) if index >= first else 64))))
    with pytest.warns(WorkerFallbackWarning, match="variable core .* can't be pickled"):
        assert values(dl) == [64] * 64
    assert dl.plan.strategy == "threads"


@pytest.mark.slow
@pytest.mark.core
def test_a_used_part_falls_back_in_the_first_epoch_of_a_cold_start(witness):
    shutdown()
    core = hashlib.blake2b()
    dl = spawned(Items(lambda index: witness(core.digest_size)))
    with pytest.warns(WorkerFallbackWarning, match="core"):
        assert values(dl) == [64] * 64
    witness.confirm("threads")


def test_a_librarys_global_goes_by_reference(tmp_path, monkeypatch, witness):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "a_log_library.py").write_text("import hashlib\nlogger = hashlib.blake2b()")
    monkeypatch.syspath_prepend(folder)
    logger, cudnn = importlib.import_module("a_log_library").logger, torch.backends.cudnn
    assert not user_code.is_users_module("a_log_library")
    try:
        dl = started(spawned(Items(lambda index: witness(logger.digest_size + cudnn.benchmark))))
        assert values(dl) == [64] * 64
    finally:
        del sys.modules["a_log_library"]
    witness.confirm("spawn")


class OpensWhenNone(Items):
    def __init__(self, make):
        super().__init__(make)
        self.reader = None

    def __getitem__(self, index):
        if self.reader is None:
            self.reader = hashlib.blake2b()
        return self.make(index + self.reader.digest_size)


class OpensWhenAbsent(Items):
    def __getitem__(self, index):
        if not hasattr(self, "reader"):
            self.reader = hashlib.blake2b()
        return self.make(index + self.reader.digest_size)


class OpensAsProperty(Items):
    @functools.cached_property
    def reader(self):
        return hashlib.blake2b()

    def __getitem__(self, index):
        return self.make(index + self.reader.digest_size)


@pytest.mark.core
@pytest.mark.parametrize("options", [{}, {"worker_init_fn": abs}])
@pytest.mark.parametrize("kind", [OpensWhenNone, OpensWhenAbsent, OpensAsProperty])
def test_each_worker_opens_what_the_first_item_opened(kind, options, witness):
    data = kind(witness)
    assert data[0] == 64
    reader, dl = data.reader, started(spawned(data, **options))
    for _ in range(2):
        assert values(dl) == list(range(64, 128))
        witness.confirm("spawn")
    assert data.reader is reader


def test_a_handle_that_only_native_code_uses_is_opened_again_too(witness):
    class Joins(Items):
        view = None

        def __getitem__(self, index):
            if self.view is None:
                self.view = mmap.mmap(-1, 3)
            return witness(index + len(b"".join([self.view])))

    assert (data := Joins(None))[0] == 3
    assert values(started(spawned(data))) == list(range(3, 67))
    witness.confirm("spawn")


def test_a_late_use_loses_no_batch_of_workers_with_state():
    core = hashlib.blake2b()
    dl = spawned(Items(lambda index: index + (index > 40 and core.digest_size - 64)), worker_init_fn=abs)
    with pytest.warns(WorkerFallbackWarning, match="(?s)core.*worker_init_fn won't run"):
        assert values(dl) == list(range(64))


@pytest.fixture(params=["Value", "RawArray", "tensor", "SharedMemory", "proxy"])
def shared(request):
    """A sequence in shared memory, inside something that has to be sent."""
    if request.param == "SharedMemory":
        memory = SharedMemory(create=True, size=1)
        yield memory, lambda part: part.buf
        shutdown()
        memory.close()
        memory.unlink()
    elif request.param == "proxy":
        with SPAWN.Manager() as manager:
            yield manager.list([0]), lambda part: part
            shutdown()
    elif request.param == "Value":
        yield SPAWN.Value("b", 0), lambda part: memoryview(part.get_obj()).cast("B")
    else:
        yield SPAWN.RawArray("b", 1) if request.param == "RawArray" else torch.zeros(1).share_memory_(), lambda p: p


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.filterwarnings("ignore::winloaders.errors.WorkerWarning")  # it changes in mid-epoch
def test_running_workers_share_what_torchs_would(shared, witness):
    started(spawned(Items(abs)))
    part, view = shared
    batches = iter(dl := started(spawned(Items(lambda index: witness(index + int(view(part)[0])), 128))))
    assert values(itertools.islice(batches, 6)) == list(range(24))
    view(part)[0] = 100
    assert values(batches)[-1] == 227 and dl.plan.strategy == "spawn"
    witness.confirm("spawn")


@pytest.mark.slow
def test_a_workers_write_to_a_shared_value_reaches_the_main_process():
    last = SPAWN.Value("q", 0)

    def make(index):
        with last.get_lock():
            last.value = os.getpid() if index == 63 and os.getpid() != main else last.value
        return index

    main = os.getpid()
    assert values(started(spawned(Items(make)))) == list(range(64)) and last.value not in (0, main)


@pytest.mark.core
def test_a_read_only_mmap_is_mapped_again(tmp_path, witness):
    (tmp_path / "other").write_bytes(bytes(64))
    (tmp_path / "records").write_bytes(bytes(range(64)))
    with open(tmp_path / "other", "rb") as other, open(tmp_path / "records", "rb") as file:
        maps = [mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) for opened in (other, file)]
        assert values(started(spawned(Items(lambda index: witness(maps[1][index]))))) == list(range(64))
    witness.confirm("spawn")


class Record:
    def __init__(self, number):
        self.box = [number]


RECORDS = {
    "dicts": (lambda number: {"box": [number]}, lambda record: record["box"]),
    "objects": (Record, lambda record: record.box),
    "tensors": (lambda number: torch.tensor([number]), lambda record: record),
    "arrays": (lambda number: np.array([number]), lambda record: record),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", RECORDS)
def test_an_edit_to_one_of_many_records_takes_effect(kind, witness):
    build, box = RECORDS[kind]
    records, expected = list(map(build, range(400))), list(range(400))
    dl = started(spawned(Items(lambda index: witness(int(box(records[index])[0])), 400)))
    for edited in (), (333,), (), (334, 7):
        for index in edited:
            box(records[index])[0] = expected[index] = -index
        assert values(dl) == expected
        witness.confirm("spawn")


@pytest.mark.parametrize("strategy", ["serial", "spawn"])
def test_records_that_are_also_held_elsewhere_stay_one_object(strategy):
    records = [{"id": number} for number in range(400)]
    held = {"best": None}
    dl = started(spawned(Items(lambda index: int(records[index] is held["best"]), 400), strategy=strategy))
    for best in 300, 301:
        held["best"] = records[best]
        assert values(dl) == [int(index == best) for index in range(400)]


class Decoded(Items):
    factor = 1

    def __init__(self, folder):
        super().__init__(None, 128)
        self.cache, self.folder = {}, folder

    def decode(self, index):
        (self.folder / f"{index}-{os.getpid()}").touch()
        return index * self.factor

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = self.decode(index)
        return self.cache[index]

    def decodings(self):
        return len([file.unlink() for file in list(self.folder.iterdir())])


def test_an_unchanged_job_has_one_version_wherever_its_pickles_objects_lie():
    steps = [lambda index, n=n: index + n for n in range(60)]
    job = TorchJob(torch.utils.data.DataLoader(Items(lambda index: steps[index](index))))
    job.persistent = job.processes_only = True
    jobs = [PickledJob(job, ObjectGraph(job), EpochSettings(0), StandInUse()) for _ in range(8)]
    first, *later = (pickled.seal()[1] for pickled in jobs)
    assert first and all(version == first for version in later)


@pytest.mark.core
def test_persistent_workers_keep_a_cache_until_the_dataset_changes(tmp_path):
    dl = started(spawned(data := Decoded(tmp_path), persistent_workers=True))
    counts = []
    for _ in range(4):
        assert values(dl) == list(range(128))
        counts.append(data.decodings())
    assert counts[0] >= 128 and counts[-1] < 32, counts
    data.factor = 2
    data.cache.clear()
    assert values(dl) == list(range(0, 256, 2))
    data.cache.update(dict.fromkeys(range(128), 7))
    assert values(dl) == [7] * 128 and dl.plan.strategy == "spawn"
    data.cache[100] = 8
    assert values(dl) == [7] * 100 + [8] + [7] * 27


@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.parametrize("part", ["slice", "array", "storage", "nothing"])
def test_a_batchs_memory_is_only_used_again_when_no_part_of_it_is_kept(part, strategy):
    keep = {
        "slice": lambda batch: batch[1, 5:],
        "array": lambda batch: batch.numpy().reshape(-1)[7:].view(np.int32),
        "storage": lambda batch: torch.empty(0, dtype=torch.int32).set_(batch.untyped_storage()),
        "nothing": lambda batch: batch[0, :3].clone(),
    }[part]
    dataset = Items(lambda index: torch.full((2**18,), index // 2, dtype=torch.int32), 40)
    loader = started(WinTorchDL(dataset, 2, strategy=strategy, num_workers=2))
    kept = [(keep(batch), batch.data_ptr()) for batch in loader]
    assert all((values == number).all() for number, (values, _) in enumerate(kept))
    assert (len({address for _, address in kept}) < 20) == (part == "nothing")


@pytest.mark.slow
@pytest.mark.fastai
@pytest.mark.restarts
def test_a_worker_leaves_out_large_imports_until_an_item_needs_them():
    from fastai.vision.all import Resize

    from winloaders import WinDL

    def item(index):
        from fastai.data.transforms import train_test_split

        torchvision = sys.modules["torchvision"]
        loaded = [name in sys.modules for name in ("torchvision.models", "torchvision.ops", "sklearn")]
        if index:
            assert "resnet18" in vars(torchvision.models) and not hasattr(torchvision, "nothing")
            return float(torchvision.ops.box_area(torch.tensor([[0, 0, 2, 3]]))), train_test_split(
                [1, 2], shuffle=False
            )
        return loaded

    shutdown()
    stock = WinDL(range(4), after_item=Resize(8), strategy="spawn", num_workers=1)
    stock.start_workers()
    loader = WinTorchDL(Items(item, 2), None, strategy="spawn", num_workers=1, worker_init_fn=lambda _: None)
    assert list(loader) == [[False] * 3, [6.0, [[1], [2]]]]
