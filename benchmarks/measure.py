"""Interleaved repeats, and their medians."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

Rows = dict[str, dict[str, float]]
Tables = Iterator[tuple[str, Rows]]  # each has a title with the unit, and rows whose first is the baseline


def interleaved(trials: dict[str, Callable[[], float]], repeats: int) -> Rows:
    """Run every trial once a round, starting each round with another."""
    names = list(trials)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(repeats):
        start = turn * len(names) // repeats
        for name in names[start:] + names[:start]:
            samples[name].append(trials[name]())
    return {name: summary(found) for name, found in samples.items()}


def summary(samples: list[float]) -> dict[str, float]:
    return {"median": statistics.median(samples), "min": min(samples), "max": max(samples)}


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def items_per_second(loader: Iterable[Any]) -> float:
    """Over one epoch."""
    began = time.perf_counter()
    return sum(len(batch[-1]) for batch in loader) / (time.perf_counter() - began)


def epochs(loaders: dict[str, Iterable[Any]], repeats: int) -> tuple[Rows, Rows]:
    """Items per second from the second epoch on, and the milliseconds of this process's CPU for each batch."""
    cpu: dict[str, list[float]] = {name: [] for name in loaders}

    def epoch(name: str) -> float:
        began = time.perf_counter(), time.process_time()
        sizes = [len(batch[-1]) for batch in loaders[name]]
        cpu[name].append(1000 * (time.process_time() - began[1]) / len(sizes))
        return sum(sizes) / (time.perf_counter() - began[0])

    for name in loaders:
        epoch(name)
    speeds = interleaved({name: partial(epoch, name) for name in loaders}, repeats)
    return speeds, {name: summary(found[1:]) for name, found in cpu.items()}


def first_batch_wait(loader: Iterable[Any]) -> float:
    began, batches = time.perf_counter(), iter(loader)
    next(batches)
    return time.perf_counter() - began
