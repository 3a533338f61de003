"""Time this checkout against another, on epochs of 1,536 photos. Each runs in its own process, and they take turns."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

HERE = Path(__file__).resolve()


def serve(photos: Path, strategy: str, start: bool) -> None:
    """For each line of input, load an epoch or start a worker, and print the seconds and the workers' own memory."""
    import psutil
    from fastai.vision.all import ImageDataLoaders, Resize, get_image_files, parent_label

    import winloaders

    files = (list(get_image_files(photos)) * 1920)[:1920]
    stock = ImageDataLoaders.from_path_func(".", files, parent_label, item_tfms=Resize(224), num_workers=0).train
    loader = winloaders.WinDL.from_dl(stock, strategy=strategy, num_workers=1 if start else 2)
    for _ in sys.stdin:
        if start:
            winloaders.shutdown()
        began = time.perf_counter()
        loader.start_workers()
        deque(islice(loader, 0 if start else None), maxlen=0)
        seconds = time.perf_counter() - began
        deque(islice(loader, 4 if start else 0), maxlen=0)  # so that the memory is that of a worker at work
        size = sum(child.memory_full_info().uss for child in psutil.Process().children()) if start else 0
        print(seconds, size / 1e6, flush=True)


def turn(process: subprocess.Popen) -> list[float]:
    print(file=process.stdin, flush=True)
    return list(map(float, process.stdout.readline().split()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="one subfolder a class")
    parser.add_argument("other", type=Path, nargs="?", help="the other checkout; without it, serve one side")
    parser.add_argument("--strategy", default="spawn")
    parser.add_argument("--pairs", type=int, default=20)
    parser.add_argument("--start", action="store_true", help="time a worker's start, in place of an epoch")
    given = parser.parse_args()
    if given.other is None:
        return serve(given.photos, given.strategy, given.start)
    command = [sys.executable, "-W", "ignore", HERE, given.photos, "--strategy", given.strategy]
    command += ["--start"] if given.start else []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        ours, theirs = (
            stack.enter_context(subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(root)}, **pipes))
            for root in (HERE.parents[1], given.other.resolve())
        )
        turn(ours), turn(theirs)
        pairs = [
            {side: turn(side) for side in ((ours, theirs) if pair % 2 else (theirs, ours))}
            for pair in range(given.pairs)
        ]
    for place, unit in enumerate(["s", "MB"] if given.start else ["s"]):
        low, median, high = statistics.quantiles([pair[ours][place] / pair[theirs][place] for pair in pairs], n=4)
        own = statistics.median(pair[ours][place] for pair in pairs)
        print(f"{own:.4g} {unit}: {median:.3f} times the other's (quartiles {low:.3f}, {high:.3f})")


if __name__ == "__main__":
    main()
