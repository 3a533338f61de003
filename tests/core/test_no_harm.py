"""Only the user's code writes to the user's objects and files."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support import Items, eventually, run_python, values

import winloaders
from winloaders import WinTorchDL

USES = {
    "threads": lambda data: list(WinTorchDL(data, 8, strategy="threads", num_workers=2)),
    "threads with a timeout": lambda data: list(WinTorchDL(data, 8, strategy="threads", num_workers=2, timeout=60)),
    "benchmark": lambda data: WinTorchDL(data, 8).benchmark_workers(["threads"], [2], seconds=0.1),
}
FILLER = """
import mmap, os, sys, time
with open(sys.argv[1], "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    place = 64
    while place < len(memory) and not os.path.exists(sys.argv[1] + " done"):
        memory[place], place = 1, place + 1
        time.sleep(0.001)
print(place - 64)
"""


@contextmanager
def filled_by_another_process(path):
    """The first 64 bytes stay 0. The block ends by checking that no byte of the other process's is gone."""
    with ThreadPoolExecutor(1) as thread:
        filler = thread.submit(run_python, "-c", FILLER, path)
        try:
            assert eventually(lambda: path.read_bytes()[64], 60)
            yield
        finally:
            path.with_name(f"{path.name} done").touch()
    assert sum(path.read_bytes()) == int(filler.result().stdout)


class Features(Items):
    def __getitem__(self, index):
        time.sleep(0.002)
        return int(self.make["store"][index])


MAPS = {
    "a view of a memmap": lambda path: np.memmap(path, np.uint8).reshape(-1, 1)[:, 0],
    "a tensor on a file": lambda path: torch.from_file(str(path), shared=True, size=10**5, dtype=torch.uint8),
}


@pytest.mark.filterwarnings("ignore::winloaders.errors.WorkerFallbackWarning")  # whoever writes, threads see a write
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kind", MAPS)
def test_a_file_that_someone_else_fills_loses_nothing(kind, use, tmp_path):
    (path := tmp_path / "features").write_bytes(bytes(10**5))
    with filled_by_another_process(path):
        USES[use](Features({"store": MAPS[kind](path)}))


class Scaling(Items):
    """It scales its rows in place, from the item `first` on."""

    def __init__(self, rows, first):
        super().__init__(None, len(rows))
        self.rows, self.first, self.calls = rows, first, 0

    def __getitem__(self, index):
        self.calls += 1
        self.rows[index] /= 2 if index >= self.first else 1
        return torch.tensor([float(self.rows[index][0])])


def ones_in_a_file(folder):
    np.ones((300, 1)).tofile(folder / "rows")
    return np.memmap(folder / "rows", float, shape=(300, 1))


ROWS = {
    "small": lambda folder: np.ones((300, 1)),
    "large": lambda folder: np.ones((300, 1000)),
    "tensor": lambda folder: torch.ones(300, 1000),
    "list": lambda folder: [np.ones(1) for _ in range(300)],
    "file": ones_in_a_file,
}


@pytest.mark.parametrize("library", ["torch", pytest.param("fastai", marks=pytest.mark.fastai)])
@pytest.mark.parametrize("kind", ROWS)
def test_timing_doesnt_spoil_a_pipeline_that_writes(kind, library, tmp_path):
    data = Scaling(ROWS[kind](tmp_path), first=3)
    timed = WinTorchDL(data, 8) if library == "torch" else winloaders.WinDataLoaders.from_dsets(data, bs=8)
    assert len(timed.benchmark_workers(["threads"], [2], seconds=0.02))
    assert data.calls == 0 and all(row[0] == 1 for row in data.rows)


def test_timing_stops_at_the_first_write_to_what_it_cant_copy():
    rows = np.ones((64, 1))

    def scale(index):
        rows[index] /= 2
        return index

    with pytest.raises(ValueError, match="has stopped.*variable rows"):
        WinTorchDL(Items(scale), 8).benchmark_workers(["threads"], [2], seconds=0.1)
    assert (rows != 1).sum() == 1


class Shuffler:
    def __init__(self):
        self.draws, self.order = random.Random(0), list(range(64))

    def __iter__(self):
        self.draws.shuffle(self.order)
        return iter(self.order)


def test_timing_leaves_a_loaders_order_and_draws_as_they_were():
    def epoch(timed):
        torch.manual_seed(0)
        random.seed(1)
        own = random.Random(0)
        data = Items(lambda index: index + random.random() + own.random())
        dl = WinTorchDL(data, 8, sampler=Shuffler(), num_workers=0)
        if timed:
            dl.benchmark_workers(["threads"], [2], seconds=0.02)
        return values(dl), own.random()

    assert epoch(timed=True) == epoch(timed=False)
