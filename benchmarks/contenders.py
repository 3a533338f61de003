"""Ways to load one stock fastai loader's items. Each gives something to iterate over once for each epoch."""

import importlib.util
import multiprocessing
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from fastai.data.load import DataLoader

from winloaders import WinDL

Contender = Callable[[DataLoader, int], Iterable[Any]]


def stock(method: str | None, loader: DataLoader, workers: int) -> Iterable[Any]:
    """fastai with workers started by `method`, or with none."""
    made = loader.new()
    made.fake_l.num_workers = workers if method else 0  # on macOS the constructor would drop it
    return _Started(made, method) if method else made


class _Started:
    def __init__(self, loader: DataLoader, method: str) -> None:
        self.loader, self.method = loader, method

    def __iter__(self) -> Iterator[Any]:
        multiprocessing.set_start_method(self.method, force=True)
        return iter(self.loader)


class _Items:
    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader.new()
        self.loader.before_iter()

    def __len__(self) -> int:
        return self.loader.n

    def __getitem__(self, index: int) -> Any:
        return self.loader.do_item(index)


class TorchPersistent:
    """torch's loader with persistent workers, then fastai's `after_batch`."""

    def __init__(self, loader: DataLoader, workers: int) -> None:
        items, method = _Items(loader), "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
        self.after_batch = items.loader.after_batch
        self.batches = torch.utils.data.DataLoader(
            items,
            loader.bs,
            shuffle=True,
            drop_last=True,
            collate_fn=items.loader.do_batch,
            num_workers=workers,
            persistent_workers=True,
            multiprocessing_context=method,
        )

    def __iter__(self) -> Iterator[Any]:
        return map(self.after_batch, self.batches)


class Spdl:
    """SPDL's thread pipeline. Its threads share fastai's transforms, so its random crops may be mixed up."""

    def __init__(self, loader: DataLoader, workers: int) -> None:
        self.items, self.workers = _Items(loader), workers

    def __iter__(self) -> Iterator[Any]:
        from spdl.pipeline import PipelineBuilder

        loader, count = self.items.loader, len(self.items)
        builder = PipelineBuilder().add_source(random.sample(range(count), count))
        builder = builder.pipe(self.items.__getitem__, concurrency=self.workers).aggregate(loader.bs, drop_last=True)
        pipeline = builder.pipe(loader.do_batch).add_sink(2 * self.workers).build(num_threads=self.workers + 1)
        with pipeline.auto_stop():
            yield from map(loader.after_batch, pipeline.get_iterator(timeout=120))


def ours(strategy: str, loader: DataLoader, workers: int) -> Iterable[Any]:
    """`'auto'` also picks its own number of workers."""
    made = WinDL.from_dl(loader, strategy=strategy, num_workers=None if strategy == "auto" else workers)
    made.start_workers()
    return made


def available() -> dict[str, Contender]:
    """Those that can run here."""
    contenders: dict[str, Contender] = {
        "stock serial": partial(stock, None),
        "stock serial again": partial(stock, None),
        "stock fork": partial(stock, "fork"),
        "stock spawn": partial(stock, "spawn"),
        "torch persistent": TorchPersistent,
        "spdl": Spdl,
        **{name: partial(ours, name) for name in ("serial", "threads", "fork", "spawn", "auto")},
    }
    missing = [] if "fork" in multiprocessing.get_all_start_methods() else ["stock fork", "fork"]
    missing += [] if importlib.util.find_spec("spdl") else ["spdl"]
    return {name: contender for name, contender in contenders.items() if name not in missing}
