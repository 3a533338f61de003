"""State and randomness that no snapshot holds, and what a batch loses on its way back."""

import ctypes
import ctypes.util
import linecache
import multiprocessing
import os
import random
import string
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from pipelines import in_the_background
from support import PROCESSES, STRATEGIES, WORKERS, Items, children, linux_only, posix_only, started, values

from winloaders import WinTorchDL, WorkerFallbackWarning, shutdown
from winloaders.core.check import limits
from winloaders.errors import WorkerWarning


def loader(make, strategy, count=64, **keywords):
    return started(WinTorchDL(Items(make, count), 4, strategy=strategy, num_workers=2, **keywords))


GENERATORS = {
    "numpy": lambda: np.random.default_rng(7).random,
    "legacy": lambda: np.random.RandomState(7).rand,
    "python": lambda: random.Random(7).random,
}


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", GENERATORS)
def test_generators_that_start_equal_stay_in_step(kind, strategy, witness):
    for_image, for_mask = GENERATORS[kind](), GENERATORS[kind]()
    dl = loader(lambda index: witness(np.array([for_image(), for_mask(), for_image()])), strategy)
    images, masks, _ = torch.cat([*dl, *dl, *dl]).T
    assert images.equal(masks) and images.unique().numel() == 192
    witness.confirm(strategy)


@pytest.mark.slow
def test_opencvs_generator_is_seeded_for_each_item(witness):
    cv2 = pytest.importorskip("cv2")

    def run(strategy):
        torch.manual_seed(0)
        dl = loader(lambda index: witness(cv2.randu(np.zeros((1, 1)), 0, 1)[0, 0]), strategy)
        draws = values(dl) + values(dl)
        witness.confirm(strategy)
        return draws

    assert len(set(reference := run("serial"))) == 128 and all(run(strategy) == reference for strategy in WORKERS)


@pytest.mark.parametrize("strategy", WORKERS)
def test_a_generator_on_a_librarys_class_is_seeded(strategy, monkeypatch, witness):
    def install():
        string.Formatter.noise = np.random.RandomState(0)

    class Installs:
        def __reduce__(self):
            return install, ()

    monkeypatch.setattr(string.Formatter, "noise", np.random.RandomState(0), raising=False)
    data = Items(lambda index, transform=string.Formatter(): witness(transform.noise.rand()))  # noqa: B008
    data.library = Installs() if strategy == "spawn" else None
    dl = started(WinTorchDL(data, 4, strategy=strategy, num_workers=2))
    assert len(set(values(dl) + values(dl))) == 128
    witness.confirm(strategy)


@posix_only
@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_native_generator_that_starts_equal_in_every_worker_never_repeats(strategy):
    library = ctypes.util.find_library("c")
    dl = loader(lambda index: ctypes.CDLL(library).rand(), strategy)
    with pytest.warns(WorkerFallbackWarning, match="items before it"):
        assert len(set(values(dl) + values(dl))) == 128


@pytest.mark.slow
@pytest.mark.core
def test_a_stale_cache_in_a_library_gets_new_workers(tmp_path, witness):
    (labels := tmp_path / "labels").write_text("1\n" * 64)
    dl = loader(lambda index: witness(int(linecache.getline(str(labels), index + 1))), "spawn")
    assert values(dl) == [1] * 64
    before = witness.confirm("spawn")
    labels.write_text("2\n" * 64)
    linecache.clearcache()
    assert values(dl) == [2] * 64 and dl.plan.strategy == "spawn" and witness.confirm("spawn") - before


@pytest.mark.slow
def test_each_worker_is_compared_before_its_batches_are_used():
    def spoil(worker):
        string.spoilt = worker

    list(loader(abs, "spawn", worker_init_fn=spoil))  # the second of the kept workers now differs
    assert values(loader(lambda index: index + 100 * getattr(string, "spoilt", 0), "spawn")) == list(range(64))


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.filterwarnings("ignore::winloaders.errors.WorkerFallbackWarning")
def test_labels_from_the_order_of_a_set_are_those_of_the_main_process():
    names = list(string.ascii_lowercase)

    def label(index):
        return list(set(names)).index(names[index % 26])

    assert values(loader(label, "spawn")) == list(map(label, range(64)))


def test_spawned_workers_order_a_set_alike():
    hashes = loader(lambda index: hash("rose"), "spawn", worker_init_fn=abs)
    assert len(set(values(hashes))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_difference_that_only_shows_late_is_told(strategy):
    main = os.getpid()
    dl = loader(lambda index: index >= 40 and os.getpid() != main, strategy, count=128)
    with pytest.warns((WorkerWarning, WorkerFallbackWarning)) as caught:
        assert not any(values(dl))
    assert "Earlier batches, 10 of them in this epoch, may differ" in str(caught[0].message)


@pytest.mark.parametrize("strategy", PROCESSES)
def test_the_next_batch_shows_a_change_in_mid_epoch(strategy, witness):
    data, found = Items(None, 128), []
    data.make, data.size = lambda index: witness(data.size), 1
    for number, batch in enumerate(dl := started(WinTorchDL(data, 4, strategy=strategy, num_workers=2))):
        found += batch.tolist()
        data.size = 1 + (number >= 9)
    assert found == [1] * 40 + [2] * 88 and dl.plan.strategy == strategy and witness.confirm(strategy)


class Sound(np.ndarray):
    rate = 16_000


class Clip:
    __slots__ = ("index", "rate")

    def __getstate__(self):
        return None, {"index": self.index}


def clip(index):
    (made := Clip()).index = index
    return made


@pytest.mark.core
@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.parametrize("kind", [lambda index: np.zeros(index).view(Sound), clip, lambda _: Image.new("L", (2, 2))])
def test_attributes_that_pickle_drops_are_carried_back(kind, strategy, witness):
    def make(index):
        (item := kind(index)).rate = 44_100 if index > 30 else 16_000
        return witness(item)

    rates = [item.rate for batch in loader(make, strategy, collate_fn=list) for item in batch]
    assert rates == [16_000] * 31 + [44_100] * 33 and witness.confirm(strategy)


@pytest.mark.parametrize("strategy", PROCESSES)
def test_state_that_cant_be_carried_back_ends_on_threads(strategy):
    def make(index):
        (item := clip(index)).rate = threading.Lock()
        return item

    with pytest.warns(WorkerFallbackWarning, match="arrives changed"):
        items = [item for batch in loader(make, strategy, collate_fn=list) for item in batch]
    assert [(item.index, item.rate.locked()) for item in items] == [(index, False) for index in range(64)]


@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_strided_slice_keeps_its_byte_order(strategy, witness):
    stored = np.arange(640, dtype=">f4").reshape(64, 10)[:, ::2]
    dl = loader(lambda index: witness(stored[index, ::2]), strategy, collate_fn=list)
    rows = [row for batch in dl for row in batch]
    assert {row.dtype.str for row in rows} == {">f4"} and np.array_equal(rows, stored[:, ::2])
    assert witness.confirm(strategy)


@pytest.mark.slow
def test_a_tensor_is_compared_however_deep_it_lies():
    def make(index):
        item = torch.tensor(os.getpid())
        for _ in range(30):
            item = {"inner": item}
        return item

    with pytest.warns(WorkerFallbackWarning, match="other items"):
        list(loader(make, "spawn", collate_fn=list))


@pytest.mark.parametrize("strategy", PROCESSES)
def test_another_thread_that_draws_is_no_fault_of_the_workers(strategy, witness):
    def make(index):
        time.sleep(0.004)
        return witness(random.random())

    with in_the_background(random.random):
        dl = loader(make, strategy)
        assert len(set(values(dl) + values(dl))) > 100
    assert dl.plan.strategy == strategy and witness.confirm(strategy)


@pytest.mark.parametrize("strategy", WORKERS)
def test_two_passing_errors_in_one_batch_keep_the_workers(strategy, tmp_path, witness):
    def make(index):
        if index in (41, 42) and not (tmp_path / str(index)).exists():
            (tmp_path / str(index)).touch()
            raise OSError("the share didn't answer")
        return witness(index)

    dl = loader(make, strategy)
    assert values(dl) == list(range(64)) and dl.plan.strategy == strategy and witness.confirm(strategy)


@pytest.mark.slow
@pytest.mark.restarts
def test_new_workers_arent_restarted_to_find_that_an_item_is_random(witness):
    shutdown()
    dl = loader(lambda index: witness(os.urandom(1)[0]), "spawn")
    before = {child.pid for child in children()}
    list(dl)
    assert witness.confirm("spawn") and {child.pid for child in children()} == before


@pytest.mark.slow
def test_the_default_device_is_compared():
    batches = iter(loader(lambda index: torch.ones(2), "spawn"))  # torch can't draw the epoch's seed on `meta`
    torch.set_default_device("meta")
    try:
        with pytest.warns(WorkerFallbackWarning, match="in place of Tensor torch.float32 on meta"):
            assert {batch.device.type for batch in batches} == {"meta"}
    finally:
        torch.set_default_device(None)


class Reader:
    """Like a wrapper of a C library: a raw descriptor, a position, and a finalizer."""

    def __init__(self, path):
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self):
        os.close(self.descriptor)

    def __getstate__(self):
        raise TypeError("cannot pickle a reader")

    def __call__(self, index):
        os.lseek(self.descriptor, index, os.SEEK_SET)
        time.sleep(0.002)
        return os.read(self.descriptor, 1)[0]


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("strategy", ["auto", *WORKERS])
@pytest.mark.filterwarnings("ignore::winloaders.errors.WorkerFallbackWarning")
def test_a_native_reader_is_never_forked_and_threads_take_turns(strategy, tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(64, 128)))
    dl = loader(Reader(tmp_path / "bytes"), strategy)
    assert values(dl) == values(dl) == list(range(64, 128))
    assert (
        dl.plan.strategy == "threads"
        and "dataset.make (Reader), so each call on it runs under a lock" in dl.plan.reason
    )


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("first", [0, 40])
def test_a_fork_that_hangs_in_a_later_epoch_moves_to_spawn(first, monkeypatch, witness):
    def make(index):
        pool = getattr(threading, "library_pool", None) if index >= first else None
        return witness(pool.submit(abs, index).result() if pool else index)

    monkeypatch.setattr(limits, "FORK_PATIENCE_SECONDS", 1)
    monkeypatch.setattr("winloaders.core.workers.recovery.SLOW_READ_SECONDS", 1)
    dl = loader(make, "fork")
    assert values(dl) == list(range(64)) and witness.confirm("fork")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        monkeypatch.setattr(threading, "library_pool", pool, raising=False)
        with pytest.warns(WorkerFallbackWarning, match="forked worker hung"):
            assert values(dl) == list(range(64))
    assert dl.plan.strategy == "spawn"


@linux_only
def test_what_multiprocessing_shares_is_still_forked(witness):
    epoch = multiprocessing.Value("i", 3)
    assert values(loader(lambda index: witness(epoch.value), "fork")) == [3] * 64 and witness.confirm("fork")
