"""What the tests share. It imports no fastai, so that workers for torch-only tests start quickly."""

import math
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

WINDOWS = sys.platform == "win32"
PROCESSES = ["fork", "spawn"] if sys.platform == "linux" else ["spawn"]
WORKERS = [*PROCESSES, "threads"]
STRATEGIES = ["serial", *WORKERS]
SCRIPTS = Path(__file__).parent / "scripts"
ROOT = Path(__file__).parent.parent
posix_only = pytest.mark.skipif(WINDOWS, reason="needs POSIX")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class Witness:
    """A transform that changes nothing, and records in a folder which process and thread called it."""

    def __init__(self, folder):
        self.folder, self.main = Path(folder), (os.getpid(), threading.get_ident())
        self.folder.mkdir(exist_ok=True)

    def __call__(self, item):
        (self.folder / f"{os.getpid()}-{threading.get_ident()}").touch()
        return item

    def take(self):
        """The callers since the last time, as (process, thread)."""
        files = list(self.folder.iterdir())
        for file in files:
            file.unlink()
        return {tuple(map(int, file.name.split("-"))) for file in files}

    def confirm(self, strategy):
        """Assert that workers of this kind, and of no other, have made items."""
        others = self.take() - {self.main}
        in_main_process = {process == self.main[0] for process, _ in others}
        assert in_main_process == {"serial": set(), "threads": {True}}.get(strategy, {False})
        return {process for process, _ in others}


class Items:
    """A dataset whose items are `make(index)`."""

    def __init__(self, make, count=64):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(int(index))


def values(batches):
    return [value for batch in batches for value in batch.tolist()]


def assert_same(ours, theirs):
    """The same nesting, types and bits."""
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    elif isinstance(ours, np.ndarray):
        assert ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs):
            assert_same(*pair)
    else:
        assert ours == theirs


def decibels(ours, stock):
    return -10 * math.log10(
        max(1e-10, float(np.square((np.asarray(ours, float) - np.asarray(stock, float)) / 255).mean()))
    )


def started(loader):
    loader.start_workers()
    return loader


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result


def alive(pid):
    try:
        process = psutil.Process(pid)
        return process.is_running() and (WINDOWS or process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def children():
    """Ours, without the helpers that `multiprocessing` keeps."""
    found = []
    for child in psutil.Process().children():
        try:
            if WINDOWS or not re.search("resource_tracker|forkserver", " ".join(child.cmdline())):
                found.append(child)
        except psutil.Error:
            continue
    return found


def shared_blocks():
    """The blocks of shared memory that this process maps, where the OS tells."""
    maps = Path("/proc/self/maps")
    return maps.read_text().count("memfd:winloaders") if sys.platform == "linux" else 0


def run_python(*arguments, check=True, python=sys.executable, timeout=280, **keywords):
    """Run a fresh interpreter to its end."""
    command = [python, *map(str, arguments)]
    result = subprocess.run(
        command, input="", capture_output=True, text=True, errors="replace", timeout=timeout, **keywords
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
