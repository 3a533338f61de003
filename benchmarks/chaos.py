"""Kill workers, interrupt and break at random, and check every batch. It signals only its own processes."""

import _thread
import argparse
import faulthandler
import random
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress

import psutil
import torch

from winloaders import WinTorchDL, WorkerFallbackWarning, shutdown

HANG_SECONDS = 120


class Noisy:
    def __len__(self) -> int:
        return 120

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.002)
        return index + torch.rand(20_000)


def kill_a_worker(choice: float) -> bool:
    with suppress(psutil.NoSuchProcess):
        if running := [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]:
            running[int(choice * len(running))].kill()
            return True
    return False


def disturbed_epoch(loader: WinTorchDL, fault: str, draws: random.Random) -> tuple[list[torch.Tensor], bool]:
    """The batches that came, and whether the fault struck."""
    batches, struck, choice = [], threading.Event(), draws.random()
    stop = draws.randrange(1, len(loader)) if fault == "break" else None

    def strike() -> None:
        if fault == "interrupt":
            struck.set()
            _thread.interrupt_main()
        elif fault == "kill" and kill_a_worker(choice):
            struck.set()

    timer = threading.Timer(draws.uniform(0.001, 0.15), strike)
    try:
        timer.start()
        for batch in loader:
            batches.append(batch)
            if len(batches) == stop:
                return batches, True
        timer.join()
        time.sleep(0.05 * (fault == "interrupt"))  # a late interrupt lands here
    except KeyboardInterrupt:
        assert fault == "interrupt"
    finally:
        timer.join()
    return batches, struck.is_set()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.filterwarnings("ignore", "Worker process .* is being replaced")
    warnings.simplefilter("error", WorkerFallbackWarning)
    draws, order = random.Random(given.seed), torch.Generator()
    strategies = ["spawn", "threads", *(["fork"] if sys.platform == "linux" else [])]
    loaders = {
        name: WinTorchDL(Noisy(), 4, shuffle=True, generator=order, strategy=name, num_workers=2)
        for name in ["serial", *strategies]
    }
    expected = [order.manual_seed(seed) and list(loaders["serial"]) for seed in range(4)]
    counts: Counter[str] = Counter()
    bad = 0
    for _ in range(3 * given.faults):
        if counts.total() == given.faults:
            break
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        strategy, seed = draws.choice(strategies), draws.randrange(len(expected))
        fault = draws.choice(["interrupt", "break", *["kill"] * 2 * (strategy != "threads")])
        loaders[strategy].start_workers()
        order.manual_seed(seed)
        batches, struck = disturbed_epoch(loaders[strategy], fault, draws)
        complete = fault != "kill" or len(batches) == len(expected[seed])
        bad += not (complete and all(map(torch.equal, batches, expected[seed])))
        counts[fault] += struck
    shutdown()
    left = len(psutil.Process().children())
    print(f"{counts.total()} faults {dict(counts)}: {bad} epochs not as expected, {left} processes left")
    return int(bool(bad or left or counts.total() < given.faults))


if __name__ == "__main__":
    sys.exit(main())
