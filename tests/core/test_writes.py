"""Making an item writes to something: the batches are those of `num_workers=0`, and a warning names it."""

import difflib
import gc
import hashlib
import html.parser
import random
import re
import shutil
import threading
import time
import warnings

import numpy as np
import pytest
import torch
from support import PROCESSES, WORKERS, Items, started, values

import winloaders
from winloaders import WinTorchDL, WorkerFallbackWarning, shutdown


def loader(data, strategy, size=8, **keywords):
    return started(WinTorchDL(data, size, strategy=strategy, num_workers=2, **keywords))


class Pixels:
    def __init__(self, pixels, first):
        self.pixels, self.first = pixels, first

    def __len__(self):
        return 64

    def __getitem__(self, index):
        row = self.pixels[index]
        if index >= self.first:
            row /= 4
        return float(row[0])


PIXELS = {
    "small array": lambda: np.full((64, 1), 16.0),
    "large array": lambda: np.full((64, 1500), 16.0),
    "tensor": lambda: torch.full((64, 1), 16.0),
    "list of arrays": lambda: [np.full(1, 16.0) for _ in range(64)],
}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("first", [0, 42])
@pytest.mark.parametrize("kind", PIXELS)
def test_a_write_in_place(kind, first, strategy):
    dl = loader(Pixels(PIXELS[kind](), first), strategy)
    with pytest.warns(WorkerFallbackWarning, match="writes to dataset.pixels"):
        epochs = [values(dl), values(dl)]
    assert epochs == [[16] * first + [scaled] * (64 - first) for scaled in (4, 1)]


@pytest.mark.core
@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("first", [0, 42])
def test_a_write_to_a_mapped_file_reaches_it_once(first, strategy, tmp_path):
    store = np.memmap(tmp_path / "store", np.int64, "w+", shape=(2, 64)).T

    def make(index):
        if index >= first:
            store[index] += index, 7
        return index

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert values(loader(Items(make), strategy)) == list(range(64))
    said = "".join(str(warning.message) for warning in caught)
    right = np.fromfile(tmp_path / "store", np.int64).reshape(2, 64).T[first:].tolist() == [
        [n, 7] for n in range(first, 64)
    ]
    assert "dataset.make<variable store" in said and (right or (strategy == "threads" and "may differ" in said))


@pytest.mark.parametrize("strategy", PROCESSES)
def test_workers_with_state_write_to_a_mapped_file(strategy, tmp_path):
    store = np.memmap(tmp_path / "store", np.int64, "w+", shape=64)
    list(loader(Items(lambda index: store.__setitem__(index, index) or 0), strategy, worker_init_fn=abs))
    assert store.tolist() == list(range(64))


class Scaled(Items):
    size = 320

    def __getitem__(self, index):
        if index % 32 == self.make:
            self.size = 320 + index
        return self.size


@pytest.mark.core
@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("at", [0, 23])
def test_a_write_to_self_later_in_the_epoch(at, strategy):
    reference, dl = Scaled(at, 128), loader(Scaled(at, 128), strategy)
    with pytest.warns(WorkerFallbackWarning, match="writes to dataset.size"):
        assert values(dl) + values(dl) == [reference[index % 128] for index in range(256)]


@pytest.mark.parametrize("strategy", WORKERS)
def test_a_count_that_only_matters_later(strategy):
    class Curriculum(Items):
        seen = 0

        def __getitem__(self, index):
            self.seen += 1
            return self.seen // 100

    with pytest.warns(WorkerFallbackWarning, match="writes to dataset.seen"):
        assert values(loader(Curriculum(None, 128), strategy)) == [0] * 99 + [1] * 29


@pytest.mark.parametrize("strategy", WORKERS)
def test_a_rare_write_that_no_other_item_reads_keeps_the_workers(strategy, witness):
    class Shards(Items):
        shard = flipped = None

        def __getitem__(self, index):
            self.flipped = index == 70
            if self.shard != index // 40:
                self.shard, self.rows = index // 40, list(range(index // 40 * 40, 200))
            return witness(self.rows[index % 40])

    dl = loader(Shards(None, 128), strategy)
    assert values(dl) == values(dl) == list(range(128)) and dl.plan.strategy == strategy
    witness.confirm(strategy)


@pytest.mark.parametrize("strategy", WORKERS)
def test_a_cache_keeps_the_workers_in_silence(strategy, witness):
    class Cached(Items):
        def __getitem__(self, index):
            return witness(self.cache.setdefault(index, index))

    (data := Cached(None)).cache = {}
    dl = loader(data, strategy)
    assert values(dl) == values(dl) == list(range(64))
    assert dl.plan.strategy == strategy and witness.confirm(strategy)


@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.parametrize("labels", [4, 12])
def test_a_vocabulary_that_grows_now_and_then_is_right(labels, strategy):
    class Labelled(Items):
        def __getitem__(self, index):
            return self.vocabulary.setdefault(f"label {index // 40}", len(self.vocabulary))

    (data := Labelled(None, 40 * labels)).vocabulary = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = values(loader(data, strategy))
    said = "".join(str(warning.message) for warning in caught)
    assert found == [index // 40 for index in range(len(data))]
    assert ("writes to dataset.vocabulary" in said) == (labels == 12) and "may differ" not in said


@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_count_that_only_a_late_item_reads_is_named(strategy):
    class Counted(Items):
        seen = 0

        def __getitem__(self, index):
            self.seen += 1
            return self.seen if index == 101 else 0

    with pytest.warns(WorkerFallbackWarning, match="(?s)writes to dataset.seen.*may differ"):
        assert values(dl := loader(Counted(None, 128), strategy))[:101] == [0] * 101
    assert dl.plan.strategy == "serial"


class Scaling(Items):
    def __getitem__(self, index):
        return index * self.scale


def scaled_batches(data, every):
    for number in range(8):
        data.scale = 1 + number // every
        yield range(8 * number, 8 * number + 8)


@pytest.mark.core
@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("every", [1, 3])
def test_a_sampler_that_tells_the_dataset_its_scale(every, strategy):
    data = Scaling(None)
    found = values(loader(data, strategy, 1, batch_sampler=scaled_batches(data, every)))
    assert found == [index * (1 + index // (8 * every)) for index in range(64)]


@pytest.mark.parametrize("strategy", WORKERS)
def test_a_sampler_that_writes_to_what_threads_would_share(strategy):
    data = Items(lambda index: index * data.scale)
    found = values(loader(data, strategy, 1, batch_sampler=scaled_batches(data, 3)))
    assert found == [index * (1 + index // 24) for index in range(64)]


@pytest.mark.parametrize("strategy", WORKERS)
def test_a_sampler_that_reuses_its_list_and_writes_as_it_ends(strategy, witness):
    class Fetched(Items):
        epoch = 0

        def __getitems__(self, indices):
            return [witness(index + 100 * self.epoch) for index in indices]

    class Reusing:
        def __iter__(self):
            batch = []
            for start in range(0, 64, 4):
                batch[:] = range(start, start + 4)
                yield batch
            data.epoch += 1

    dl = loader(data := Fetched(None), strategy, 1, batch_sampler=Reusing())
    assert values(dl) + values(dl) == [*range(64), *range(100, 164)]
    witness.confirm(strategy)


class Shifter:
    def draw(self):
        self.by = random.randrange(10**9)

    def pair(self, index):
        self.draw()
        image = index + self.by
        time.sleep(0.001)
        return image, index + self.by


SHIFTER = Shifter()


@pytest.mark.core
@pytest.mark.fastai
def test_threads_never_race_on_a_shared_object_whichever_method_writes_to_it():
    dl = winloaders.WinDL(Items(abs), bs=4, after_item=lambda n: SHIFTER.pair(n), strategy="threads", num_workers=3)
    with pytest.warns(WorkerFallbackWarning, match="writes to .*SHIFTER.*, which threads share"):
        assert all(images.equal(masks) for images, masks in [*dl, *dl])


def test_threads_lock_a_librarys_object_that_writes_to_itself(witness):
    matcher = difflib.SequenceMatcher(None, "", "x" * 64)

    def make(index):
        matcher.set_seq1("x" * index)
        time.sleep(0.001)
        return witness(matcher.find_longest_match().size)

    dl = loader(Items(make), "threads")
    assert values(dl) == values(dl) == list(range(64)) and witness.confirm("threads")
    assert "matcher" in dl.plan.reason and "under a lock" in dl.plan.reason


def test_a_librarys_object_that_a_repeat_advances_is_named():
    parser = html.parser.HTMLParser()  # it counts the lines that it has been fed
    with pytest.warns(WorkerFallbackWarning, match="(?s)variable parser.*may differ"):
        found = values(dl := loader(Items(lambda index: parser.feed("<p>\n") or parser.getpos()[0]), "threads"))
    assert dl.plan.strategy == "serial" and found == sorted(found)


@pytest.mark.parametrize("timeout", [0, 60])
def test_threads_go_on_after_a_set_up_at_the_first_item(timeout, witness):
    hasher = None

    def make(index):
        nonlocal hasher
        if hasher is None:
            hasher = hashlib.blake2b()
        return witness(index + hasher.digest_size)

    dl = loader(Items(make), "threads", timeout=timeout)
    assert values(dl) == list(range(64, 128)) and witness.confirm("threads") and "under a lock" in dl.plan.reason


@pytest.mark.parametrize("timeout", [0, 60])
@pytest.mark.parametrize("pause", [0, 0.002])
def test_each_item_writes_once_and_another_threads_entries_stay(pause, timeout):
    log, words, done, written = [], {}, threading.Event(), []

    def make(index):
        log.append("item")
        time.sleep(pause)
        words[index] = len(words.keys() & set(range(64)))
        return words[index]

    def write():
        while not done.wait(0.004) and len(written) < 2000:
            written.append(len(written))
            log.append(written[-1])
            words[str(written[-1])] = None

    log.append("begun")
    (writer := threading.Thread(target=write)).start()
    try:
        # Either writer may be the first to end the threads. An item's write warns, and the other thread's doesn't.
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", WorkerFallbackWarning)
            found = values(dl := loader(Items(make), "threads", timeout=timeout))
    finally:
        done.set()
        writer.join()
    assert dl.plan.strategy == "serial" and re.search("variable (log|words)", dl.plan.reason)
    assert len(said) == 1 or (not said and "keeps changing" in dl.plan.reason)
    assert found == list(range(64)) and log.count("item") == 64
    assert [entry for entry in log if type(entry) is int] == written
    assert [key for key in words if isinstance(key, str)] == list(map(str, written))


def test_a_file_that_is_read_in_order_loses_no_line_to_a_thread(tmp_path):
    (tmp_path / "lines").write_text("".join(f"{number}\n" for number in range(999)))
    with open(tmp_path / "lines") as lines, pytest.warns(WorkerFallbackWarning):
        assert values(loader(Items(lambda index: int(lines.readline())), "threads")) == list(range(64))


class Unpacked(Items):
    def __init__(self, folder, witness):
        super().__init__(witness)
        self.folder = folder
        folder.mkdir()

    def __del__(self):
        shutil.rmtree(self.folder, ignore_errors=True)

    def __getitem__(self, index):
        return self.make((index, self))


@pytest.mark.core
@pytest.mark.parametrize("strategy", ["auto", "spawn", "threads"])
def test_a_finalizer_never_runs_on_our_copies(strategy, tmp_path, witness):
    data = Unpacked(tmp_path / "scratch", witness)
    dl = loader(data, strategy, collate_fn=list, timeout=60)
    for _ in range(3):
        assert [item for batch in dl for item in batch] == [(index, data) for index in range(64)]
    witness.confirm("threads" if strategy == "threads" else "spawn")
    list(loader(Items(abs), "spawn"))  # its workers have dropped the earlier job by now
    gc.collect()
    assert data.folder.exists()


@pytest.mark.slow
@pytest.mark.parametrize("change", [None, "in the main process", pytest.param("in a worker", marks=pytest.mark.core)])
def test_the_main_process_hands_over_to_cold_workers_in_mid_epoch(change, witness):
    class Slow(Items):
        shift = 0

        def __getitem__(self, index):
            if (change, index) in [("in the main process", 20), ("in a worker", 1990)]:
                self.shift = 5000
            time.sleep(0.3 * (index in range(24, 600) and len(list(witness.folder.iterdir())) < 2))
            return witness(index + self.shift + torch.rand((), dtype=torch.float64).item())

    def run(strategy):
        torch.manual_seed(0)
        return values(WinTorchDL(Slow(None, 2000), 4, strategy=strategy, num_workers=2))

    shutdown()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = run("spawn")
    assert ["dataset.shift" in str(warning.message) for warning in caught] == [True] * (change == "in a worker")
    assert found == run("serial") and witness.main in (callers := witness.take()) and len(callers) > 1


@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("rows", [range(64), range(100, 164)], ids=["whole", "subset"])
def test_a_write_inside_a_record_is_named(rows, strategy):
    class Boxes(Items):
        def __getitem__(self, index):
            self.records[index]["box"] *= 2
            return int(self.records[index]["box"][0])

    (data := Boxes(None, 200)).records = [{"box": np.ones(4)} for _ in range(200)]
    dl = loader(torch.utils.data.Subset(data, rows), strategy)
    with pytest.warns(WorkerFallbackWarning, match="writes to dataset.dataset.records"):
        assert values(dl) + values(dl) == [2] * 64 + [4] * 64


@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_late_write_to_a_librarys_transform(strategy):
    class Growing(Items):
        def __getitem__(self, index):
            if index == 42:
                self.make.output_size = 3
            return len(self.make(torch.ones(1, 6))[0])

    with pytest.warns(WorkerFallbackWarning, match="writes to dataset.make.output_size"):
        assert values(loader(Growing(torch.nn.AdaptiveAvgPool1d(2)), strategy)) == [2] * 42 + [3] * 22


def test_threads_never_race_on_a_shared_flag_that_ends_as_it_began():
    def make(index):
        flags["odd"] = index % 4 == 1
        time.sleep(0.001)
        return flags["odd"]

    flags = {"odd": False}
    with pytest.warns(WorkerFallbackWarning, match="writes to .*flags"):
        assert values(loader(Items(make), "threads")) == [False, True, False, False] * 16


BULK = {
    "array": lambda: np.full((600, 512), 16.0),
    "tensor": lambda: torch.full((600, 512), 16.0),
    "list of arrays": lambda: [np.full(1, 16.0) for _ in range(600)],
}


@pytest.mark.parametrize("kind", BULK)
def test_a_write_to_bulk_data_through_a_subset_happens_once_under_threads(kind):
    data = Pixels(BULK[kind](), first=0)
    with pytest.warns(WorkerFallbackWarning, match="writes to dataset.dataset.pixels"):
        assert values(loader(torch.utils.data.Subset(data, range(501, 565)), "threads")) == [4] * 64
    assert [float(row[0]) for row in data.pixels] == [16] * 501 + [4] * 64 + [16] * 35
