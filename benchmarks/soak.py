"""Many epochs, and many loaders made and dropped: does anything grow?"""

import argparse
import gc
import sys
import threading
import time
from collections.abc import Callable

import numpy as np
import psutil
import torch

from winloaders import WinDL, shutdown
from winloaders.core.system.heap import return_freed_memory
from winloaders.core.workers.pool import REST_SECONDS


def make_loader(strategy: str) -> WinDL:
    table, names = np.random.rand(48, 3000), [f"{number}.jpg" for number in range(300)]

    class Rows:
        def __len__(self) -> int:
            return 48

        def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
            return table[index], len(names[index])

    loader = WinDL(Rows(), bs=8, shuffle=True, after_item=lambda item: item, strategy=strategy, num_workers=2)
    loader.start_workers()
    return loader


def processes() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children()]


def census() -> dict[str, int]:
    gc.collect()
    return_freed_memory()  # glibc keeps up to tens of MiB that are free, and how much is chance
    time.sleep(1)
    memory = sum(member.memory_info().rss for member in processes())
    # Idle workers let go of their blocks. Until then, how many are open depends on the moment.
    time.sleep(REST_SECONDS + 2)
    gc.collect()  # the latest loader may have been in use by our threads during the first collection
    family = processes()
    blocks = [part for member in family for part in getattr(member, "memory_maps", list)() if "memfd" in part.path]
    return {
        "processes": len(family),
        "threads": threading.active_count(),
        "handles": sum(member.num_handles() if sys.platform == "win32" else member.num_fds() for member in family),
        "shared KiB": sum(part.size for part in blocks) // 1024,
        "memory MiB": memory // 2**20,
    }


def soak(title: str, step: Callable[[], object], count: int) -> bool:
    counted = []
    for steps in (max(10, count // 10), count):
        for _ in range(steps):
            step()
        counted.append(census())
    before, after = counted
    print(f"{title:22}", ", ".join(f"{name} {before[name]} -> {after[name]}" for name in before), flush=True)
    return all(after[name] <= before[name] * (1.05 if name == "memory MiB" else 1) for name in before)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=500)
    parser.add_argument("--loaders", type=int, default=200)
    given = parser.parse_args()
    torch.set_num_threads(1)
    flat = []
    for strategy in ["spawn", "threads", *(["fork"] if sys.platform == "linux" else [])]:
        loader = make_loader(strategy)
        flat.append(soak(f"{strategy}, {given.epochs} epochs", lambda loader=loader: list(loader), given.epochs))
        flat.append(
            soak(f"{strategy}, {given.loaders} loaders", lambda s=strategy: list(make_loader(s)), given.loaders)
        )
        shutdown()
    print("flat" if all(flat) else "SOMETHING GREW")
    return int(not all(flat))


if __name__ == "__main__":
    sys.exit(main())
