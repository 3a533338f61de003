"""Time this checkout against another, on epochs of 1,536 photos. Each runs in its own process, and they take turns."""

import argparse
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).resolve()


def serve(photos: Path, strategy: str) -> None:
    """Load an epoch for each line of input, and print its items per second."""
    import contenders
    import measure
    import workloads

    loader = contenders.ours(strategy, workloads.photos(workloads.Source(photos, photos)).train, workers=2)
    for _ in sys.stdin:
        print(measure.items_per_second(loader), flush=True)


def epoch(process: subprocess.Popen) -> float:
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="one subfolder a class")
    parser.add_argument("other", type=Path, nargs="?", help="the other checkout; without it, serve one side")
    parser.add_argument("--strategy", default="spawn")
    parser.add_argument("--pairs", type=int, default=20)
    given = parser.parse_args()
    if given.other is None:
        return serve(given.photos, given.strategy)
    command = [sys.executable, "-W", "ignore", HERE, given.photos, "--strategy", given.strategy]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        ours, theirs = (
            stack.enter_context(subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(root)}, **pipes))
            for root in (HERE.parents[1], given.other.resolve())
        )
        epoch(ours), epoch(theirs)
        ratios = []
        for pair in range(given.pairs):
            speeds = {side: epoch(side) for side in ((ours, theirs) if pair % 2 else (theirs, ours))}
            ratios.append(speeds[theirs] / speeds[ours])
    low, median, high = statistics.quantiles(ratios, n=4)
    print(
        f"{given.strategy}: an epoch takes {median:.3f} times as long as the other's (quartiles {low:.3f}, {high:.3f})"
    )


if __name__ == "__main__":
    main()
