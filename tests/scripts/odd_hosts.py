"""Loads in a program that is unusual in the way that its argument names, and prints the plan."""

import multiprocessing
import os
import sys
import time
import warnings
from pathlib import Path

import torch

from winloaders import WinTorchDL


class Photos:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        print(end="")
        time.sleep(0.01)
        return torch.full([9000], index)


def load(strategy="spawn"):
    dl = WinTorchDL(Photos(), 4, strategy=strategy, num_workers=1)
    dl.start_workers()
    assert torch.cat(list(dl))[:, 0].tolist() == list(range(64))
    with open("plans", "a") as plans:
        print(dl.plan, file=plans)
    return dl


def embedded():
    sys.executable = str(Path("host").resolve())
    multiprocessing.set_executable(sys.executable)
    load()


def frozen():
    sys.frozen = True
    load("auto")
    real, sys.executable = sys.executable, str(Path("host").resolve())
    multiprocessing.set_executable(real)
    load()


def daemon():
    multiprocessing.current_process().daemon = True
    load()


def daemon_without_console():
    sys.stdin = sys.stdout = sys.stderr = None
    for descriptor in range(3):
        os.close(descriptor)
    daemon()


def forked_after_loading():
    dl = load()
    batches = iter(dl)
    seen = [next(batches) for _ in range(6)]
    child = os.fork()
    torch.set_num_threads(1)  # or torch itself hangs in the child
    assert torch.cat([*seen, *batches])[:, 0].tolist() == list(range(64))
    load()
    if child:
        assert os.waitpid(child, 0)[1] == 0


def no_more_processes():
    import resource

    load("threads")
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 1, limit[1]))
    warnings.simplefilter("ignore")
    load()


def no_room_for_a_copy():
    import resource

    import psutil

    load("threads")  # so that their stacks and heaps are there
    os.remove("plans")
    Photos.table = torch.ones(10**8)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300 * 2**20, -1))
    with warnings.catch_warnings(record=True) as caught:
        load()
    [said] = [str(warning.message) for warning in caught]
    assert "no memory for a copy of the pipeline, whose arrays take 381 MiB" in said and "mmap_mode" in said


def small_shared_memory():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # which also bounds a block
    load()


globals()[sys.argv[1]]()
