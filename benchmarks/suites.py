"""The measurements. Each yields `Tables`."""

import gc
import multiprocessing
import pickle
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import contenders
import numpy as np
import pandas as pd
import psutil
import torch
import workloads
from fastai.collab import CollabDataLoaders
from fastai.data.core import DataLoaders, TfmdDL
from fastai.tabular.all import Categorify, TabularDataLoaders
from fastai.vision.all import Learner, aug_transforms, resnet18
from image_suites import awkward, filling, folders, images, own_datasets, quality, validation
from keeping_suites import checkpoints, hits
from limit_suites import busy, ceiling, fallback, in_step, large_items, small
from measure import Tables, first_batch_wait, interleaved, items_per_second, seconds, summary
from torch import nn

import winloaders
from winloaders import WinDataLoaders, WinDL

PROCESSES = ["spawn", "fork"] if sys.platform == "linux" else ["spawn"]


def steady(given: Namespace, source: workloads.Source) -> Tables:
    """Every contender on every workload, from the second epoch on."""
    for name in given.workloads:
        loader = workloads.ALL[name](source).train
        # Stock spawn only measures its imports, so the photos are enough.
        skipped = {"stock spawn"} if name not in ("photos", "short_photos") else set()
        chosen = [row for row in contenders.available() if row not in skipped and row in (given.rows or [row])]
        loaders = {row: contenders.available()[row](loader, given.workers) for row in chosen}
        for row in loaders.keys() - {"stock spawn", "stock serial again"}:
            items_per_second(loaders[row])
        trials = {row: partial(items_per_second, made) for row, made in loaders.items()}
        yield f"{name}, items/s", interleaved(trials, given.repeats)


def waits(given: Namespace, source: workloads.Source) -> Tables:
    """The wait for the first batch."""
    loader = workloads.short_photos(source).train

    def cold(strategy: str) -> float:
        winloaders.shutdown()
        return first_batch_wait(WinDL.from_dl(loader, strategy=strategy, num_workers=given.workers))

    trials = {"stock serial": partial(first_batch_wait, loader), **{name: partial(cold, name) for name in PROCESSES}}
    yield "first batch of a cold start, s", interleaved(trials, 3 * given.repeats)

    loader = workloads.images(source.files(source.count(12_500))).train
    loaders = {"stock serial": loader, **{name: contenders.ours(name, loader, given.workers) for name in PROCESSES}}

    def later(made: Any) -> float:
        time.sleep(0.3)  # the workers drop the batches that they were making
        return first_batch_wait(made)

    for made in loaders.values():
        list(islice(made, 4))
    trials = {name: partial(later, made) for name, made in loaders.items()}
    yield f"first batch of a later epoch of {loader.n:,} photos, s", interleaved(trials, 3 * given.repeats)


def _fit(dls: DataLoaders, model: nn.Module, epochs: int) -> float:
    learn = Learner(dls, model, loss_func=nn.CrossEntropyLoss())
    if torch.device(dls.device).type == "cuda":
        learn.to_fp16()
    with learn.no_bar(), learn.no_logging():
        return seconds(partial(learn.fit, epochs))


def _with_workers(dls: DataLoaders, method: str, count: int) -> DataLoaders:
    multiprocessing.set_start_method(method, force=True)
    loaders = [loader.new() for loader in dls.loaders]
    for loader in loaders:
        loader.fake_l.num_workers = count
    return DataLoaders(*loaders, device=dls.device)


def fit(given: Namespace, source: workloads.Source) -> Tables:
    """Five short epochs with validation and a tiny model, from a cold start."""
    dls, epochs = workloads.short_photos(source), source.count(5, least=1)

    def run(make: Any) -> float:
        winloaders.shutdown()
        return _fit(make(), nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, dls.c)), epochs)

    makers = {
        "stock serial": lambda: dls,
        "stock spawn": partial(_with_workers, dls, "spawn", given.workers),
        "spawn": partial(WinDataLoaders.from_dls, dls, strategy="spawn", num_workers=given.workers),
    }
    trials = {row: partial(run, make) for row, make in makers.items() if row in (given.rows or [row])}
    yield f"{epochs} epochs from a cold start, s", interleaved(trials, given.repeats)


def tables(given: Namespace, source: workloads.Source) -> Tables:
    """Tabular and collaborative loaders."""
    draws, count = np.random.default_rng(0), source.count(10_000, least=200)
    frame = pd.DataFrame(
        {name: draws.integers(100, size=count) for name in ("user", "item")} | {"y": draws.random(count)}
    )
    for name, dls in {
        "tabular": TabularDataLoaders.from_df(
            frame, procs=[Categorify], cat_names=["user"], cont_names=["item"], y_names="y"
        ),
        "collaborative": CollabDataLoaders.from_df(frame),
    }.items():
        loaders = {"stock serial": dls.train, "auto": WinDataLoaders.from_dls(dls).train}
        yield (
            f"{name}, items/s",
            interleaved({n: partial(items_per_second, dl) for n, dl in loaders.items()}, 3 * given.repeats),
        )


def _memory(kind: str) -> dict[int, float]:
    """Of each child process, in MiB."""
    workers = [child for child in psutil.Process().children() if "resource_tracker" not in " ".join(child.cmdline())]
    return {child.pid: getattr(child.memory_full_info(), kind) / 2**20 for child in workers}


def memory(given: Namespace, source: workloads.Source) -> Tables:
    """What workers add."""
    rows = {}
    for name in ("stock spawn", "spawn"):
        winloaders.shutdown()
        loader = contenders.available()[name](workloads.short_photos(source).train, given.workers)
        rows[name] = summary([list(_memory("uss").values()) for _ in islice(loader, 5)][-1])
        gc.collect()
    yield "a worker's own memory, MiB", rows

    def used() -> float:
        return (psutil.virtual_memory().total - psutil.virtual_memory().available) / 2**20

    size = source.count(2048)
    rows = {"the array": summary([size])}
    for name, ones in ("numpy", np.ones), ("torch", partial(torch.ones, dtype=torch.float64)):
        winloaders.shutdown()
        gc.collect()
        dataset = workloads.Computed(partial(_row_sum, ones((size, 2**17))), size)
        before = used()
        contenders.ours("spawn", TfmdDL(workloads.Computed(abs, 64), num_workers=0), given.workers)
        idle, loader = used(), contenders.ours("spawn", TfmdDL(dataset, num_workers=0), given.workers)
        items_per_second(loader), items_per_second(loader)
        rows[f"spawn, {name}"] = summary([used() - idle])
        rows[f"spawn, {name}, with imports"] = summary([used() - before])
        del dataset, loader
    yield f"added by all workers for an array of {size} MiB, MiB", rows


def _row_sum(table: Any, index: int) -> float:
    return float(table[index].sum())


def _cpu_seconds() -> float:
    """Of this process and its workers."""
    processes = [psutil.Process(), *psutil.Process().children()]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def records(given: Namespace, source: workloads.Source) -> Tables:
    """The CPU time of all processes before the first batch of a later epoch, over unchanged records."""

    def cpu(action: Any) -> float:
        began = _cpu_seconds()
        action()
        time.sleep(0.3)  # for every worker to have loaded the job
        return max(_cpu_seconds() - began, 0.01)  # the clock's step

    def first_batch(loader: Any) -> float:
        batches = iter(loader)
        spent = cpu(partial(next, batches))
        next(batches)  # a loader that only ever gives one batch would stop using its workers
        return spent

    for kind, make in workloads.RECORDS.items():
        count = source.count(100_000 if kind == "tensors" else 1_000_000, least=1000)
        if count > 1000:  # or the workers would drop the last records on this one's time
            winloaders.shutdown()
        items = make(count)
        dataset = workloads.Computed(partial(workloads.record_size, items), count)
        stock = TfmdDL(dataset, bs=64, num_workers=0)
        trials = {
            "pickle.dumps": partial(cpu, partial(pickle.dumps, items)),
            "stock serial": partial(first_batch, stock),
        }
        for name in "serial", "spawn":
            loader = contenders.ours(name, stock, given.workers)
            list(islice(loader, 8))
            trials[name] = partial(first_batch, loader)
        yield f"CPU before the first batch, {count:,} {kind}, s", interleaved(trials, given.repeats)


def overhead(given: Namespace, source: workloads.Source) -> Tables:
    """Serial loading of one tiny item a batch."""
    dataset = workloads.Computed(abs, source.count(20_000))
    fastai_loader = TfmdDL(dataset, bs=1, num_workers=0)
    for library, stock in ("fastai", fastai_loader), ("torch", torch.utils.data.DataLoader(dataset)):
        loaders = {"stock serial": stock, "serial": WinDL.from_dl(stock, num_workers=0)}
        trials = {name: lambda made=made: 1e6 / items_per_second(made) for name, made in loaders.items()}
        yield f"a batch of one tiny item, {library}, µs", interleaved(trials, 3 * given.repeats)


class _ReadyMade:
    def __init__(self, loader: Any) -> None:
        plain = loader.new(after_batch=[], device=torch.device("cpu"))
        self.loader, self.batches = loader, list(islice(plain, 8))

    def __call__(self, samples: Any) -> Iterator[Any]:
        return (self.batches[number % len(self.batches)] for number in range(len(self.loader)))


def gpu(given: Namespace, source: workloads.Source) -> Tables:
    """A ResNet-18 epoch with `aug_transforms` and mixed precision. Without a GPU, a few batches as a smoke test."""
    device, cores = ("cuda" if torch.cuda.is_available() else "cpu"), psutil.cpu_count() or 1
    count, size = (source.count(8000, least=256), 64) if device == "cuda" else (16, 4)
    files = source.files(count)
    dls = workloads.images(files, valid_pct=1 / count, bs=size, batch_tfms=aug_transforms(), device=device)
    model, ours = resnet18(num_classes=dls.c), WinDataLoaders.from_dls(dls, strategy="spawn")
    ours.start_workers()
    makers: dict[str, Any] = {"stock serial": lambda: dls, "spawn": lambda: ours}
    for workers in sorted({min(cores, n) for n in (4, 8, 12, 16)}) if sys.platform == "linux" else ():
        makers[f"stock fork, {workers}"] = partial(_with_workers, dls, "fork", workers)
    ready = DataLoaders(dls.train.new(create_batches=_ReadyMade(dls.train)), dls.valid, device=dls.device)
    makers["ready-made batches"] = lambda: ready
    _fit(ours, model, epochs=1)
    trials = {name: lambda make=make: _fit(make(), model, epochs=1) for name, make in makers.items()}
    yield f"a ResNet-18 epoch of {count} photos on {device}, s", interleaved(trials, given.repeats)


ALL = {
    suite.__name__: suite
    for suite in (
        *(steady, images, validation, folders, own_datasets, awkward, filling, quality),
        *(small, ceiling, in_step, fallback, busy, large_items),
        *(hits, checkpoints),
        *(waits, fit, tables, memory, records, overhead, gpu),
    )
}
