"""Workers are compared with the main process before they are trusted."""

import itertools
import os
import queue
import string
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.random import rand
from support import PROCESSES, WORKERS, Items, linux_only, started, values

from winloaders import WinTorchDL, WorkerError, WorkerFallbackWarning
from winloaders.core.check import limits


class Counter:
    def __init__(self):
        self.calls = -1

    def __call__(self, index):
        self.calls += 1
        return self.calls


def closure_counter():
    calls = -1

    def count(index):
        nonlocal calls
        calls += 1
        return calls

    return count


def growing_vocabulary():
    vocabulary = {}
    return lambda index: vocabulary.setdefault(f"word {index}", len(vocabulary))


def running_generator():
    numbers = (number for number in range(64))
    return lambda index: next(numbers)


def native_iterator():
    numbers = itertools.count()
    return lambda index: next(numbers)


def shrinking_list():
    numbers = list(range(1000))
    return lambda index: numbers.pop(0)


def filled_queue():
    numbers = queue.Queue()
    for number in range(64):
        numbers.put(number)
    return lambda index: numbers.get_nowait()


def counter_beside_noise():
    counter = Counter()
    return lambda index: (counter(index), os.urandom(1)[0])


STATEFUL = [Counter, closure_counter, growing_vocabulary, running_generator, native_iterator, shrinking_list]


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("kind", [*STATEFUL, filled_queue, counter_beside_noise])
def test_items_that_depend_on_earlier_ones_load_serially_and_lose_nothing(kind, strategy):
    dl = WinTorchDL(Items(kind()), 4, strategy=strategy, num_workers=2)
    with pytest.warns(WorkerFallbackWarning) as caught:
        batches = list(started(dl))
    assert values(batch[0] if isinstance(batch, list) else batch for batch in batches) == list(range(64))
    assert dl.plan.strategy == "serial" and "items before it" in str(caught[-1].message)


@pytest.mark.parametrize("strategy", WORKERS)
def test_collation_that_depends_on_earlier_batches_loads_serially(strategy):
    counter = Counter()
    dl = WinTorchDL(Items(abs, 200), 20, collate_fn=counter, strategy=strategy, num_workers=2)
    with pytest.warns(WorkerFallbackWarning, match="before it"):
        assert list(started(dl)) == list(range(10))


def test_a_generator_that_items_dont_use_is_no_reason_for_a_fallback(witness):
    data = Items(witness)
    data.unused = (number for number in range(3))
    assert values(started(WinTorchDL(data, 4, strategy="spawn", num_workers=2))) == list(range(64))
    assert witness.confirm("spawn") and list(data.unused) == [0, 1, 2]


@pytest.mark.slow
def test_a_setting_lost_on_the_way_ends_on_threads(monkeypatch, witness):
    monkeypatch.setattr(string, "digits", "01")
    dl = WinTorchDL(
        Items(lambda index: witness((index, len(string.digits)))), batch_size=4, strategy="spawn", num_workers=2
    )
    with pytest.warns(WorkerFallbackWarning, match=r"(?s)other items.*item 0, part \[1\].*on_worker_start"):
        assert values(sizes for _, sizes in started(dl)) == [2] * 64
    witness.take()
    list(dl)
    witness.confirm("threads")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", PROCESSES)
def test_the_process_id_in_an_item_fails_the_check(strategy):
    dl = started(
        WinTorchDL(Items(lambda index: os.getpid()), batch_size=4, strategy=strategy, num_workers=2, fallback=False)
    )
    with pytest.raises(WorkerError, match="other items"):
        list(dl)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", WORKERS)
def test_randomness_of_its_own_keeps_the_workers(strategy, witness):
    data = Items(lambda index: witness((index, np.random.default_rng().random())))
    batches = list(started(WinTorchDL(data, batch_size=4, strategy=strategy, num_workers=2)))
    assert values(index for index, _ in batches) == list(range(64))
    assert len(set(values(draw for _, draw in batches))) == 64
    witness.confirm(strategy)


@pytest.mark.slow
def test_a_changed_pipeline_is_checked_again(monkeypatch):
    dl = started(WinTorchDL(Items(abs), batch_size=4, strategy="spawn", num_workers=2))
    list(dl)
    monkeypatch.setattr(string, "digits", "01")
    dl.dataset.make = lambda index: len(string.digits)
    with pytest.warns(WorkerFallbackWarning):
        assert values(dl) == [2] * 64


def test_the_main_process_makes_the_first_items_and_few_others(tmp_path):
    main = os.getpid()

    def make(index):
        if os.getpid() == main:
            with open(tmp_path / "log", "a") as log:
                log.write(f"{index} ")
        return index

    dl = started(WinTorchDL(Items(make, 200), batch_size=64, strategy="spawn", num_workers=2))
    for first in 16, 2:
        assert values(dl) == list(range(200))
        made = list(map(int, (tmp_path / "log").read_text().split()))
        (tmp_path / "log").unlink()
        assert made[:first] == list(range(first)) and len(set(made)) == len(made) <= first + 7  # one of each task


@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_rare_item_that_only_workers_fail_at_moves_the_job_down(strategy):
    main = os.getpid()

    def make(index):
        if index == 63 and os.getpid() != main:
            raise LookupError("no plugin for this format")
        return index

    dl = started(WinTorchDL(Items(make), batch_size=4, strategy=strategy, num_workers=2))
    with pytest.warns(WorkerFallbackWarning, match="no plugin"):
        assert values(dl) == list(range(64))
    assert dl.plan.strategy == "threads"


def test_a_draw_that_escapes_the_routing_ends_serial():
    def run(strategy):
        dl = WinTorchDL(Items(lambda index: rand()), batch_size=4, strategy=strategy, num_workers=2)
        torch.manual_seed(0)
        np.random.seed(0)
        return values(dl), np.random.rand(), dl.plan.strategy

    with pytest.warns(WorkerFallbackWarning, match="global random generator"):
        assert run("threads") == run("serial")


def test_threads_never_share_a_scratch_array():
    scratch = np.zeros(2**18)

    def make(index):
        scratch[:] = index
        time.sleep(0.001)
        return scratch[0]

    with pytest.warns(WorkerFallbackWarning, match="writes to .*scratch"):
        assert values(WinTorchDL(Items(make), batch_size=4, strategy="threads", num_workers=2)) == list(range(64))


@pytest.mark.slow
@linux_only
def test_a_forked_worker_that_deadlocks_gives_way_to_spawn(monkeypatch, witness):
    monkeypatch.setattr(limits, "FORK_PATIENCE_SECONDS", 1)
    with ThreadPoolExecutor(1) as pool:  # as in OpenCV or OpenMP, a child inherits the pool without its threads
        pool.submit(int).result()
        monkeypatch.setattr(threading, "library_pool", pool, raising=False)

        def make(index):
            pool = getattr(threading, "library_pool", None)
            return witness(pool.submit(abs, index).result() if pool else index)

        dl = started(WinTorchDL(Items(make), 4, strategy="fork", num_workers=2))
        with pytest.warns(WorkerFallbackWarning, match="forked worker hung"):
            assert values(dl) == list(range(64))
    assert dl.plan.strategy == "spawn" and witness.confirm("spawn")
