"""The limits: jobs too small for workers, the most that the main process can take, and work that can't overlap."""

import hashlib
import subprocess
import sys
import time
import warnings
from argparse import Namespace
from functools import partial
from typing import Any

import contenders
import numpy as np
import psutil
import torch
import workloads
from fastai.data.core import TfmdDL
from fastai.vision.augment import Resize
from measure import Tables, epochs, interleaved, seconds, summary
from PIL import Image

import winloaders
from winloaders import WinDataLoaders, WinTorchDL, WorkerFallbackWarning


def small(given: Namespace, source: workloads.Source) -> Tables:
    """`'auto'` against stock's loader with no workers."""
    photos = workloads.images(source.files(source.count(400)), item_tfms=Resize(32))
    texts = workloads.short_texts(source.count(600, least=128))
    files = source.files(20)

    def predict(dls: Any) -> float:
        return seconds(lambda: list(dls.test_dl(files)))

    def choices(stock: Any) -> dict[str, Any]:
        ours = partial(WinDataLoaders.from_dls, stock)
        return {"stock serial": stock, "serial": ours(num_workers=0), "auto": ours()}

    trials = {row: partial(predict, dls) for row, dls in choices(photos).items()}
    yield "a new test_dl of 20 photos at size 32, s", interleaved(trials, 3 * given.repeats)
    loaders = {row: dls.train for row, dls in choices(texts).items()}
    trials = {row: partial(seconds, partial(list, loader)) for row, loader in loaders.items()}
    yield f"the first epoch of {texts.train.n} short texts, s", interleaved(trials, 1)
    yield f"a later epoch of {texts.train.n} short texts, s", interleaved(trials, 3 * given.repeats)


def _sleep(image: torch.Tensor, index: int) -> torch.Tensor:
    time.sleep(1e-5)
    return image


def ceiling(given: Namespace, source: workloads.Source) -> Tables:
    """Items that only sleep, in batches of 64 images, from twice the workers."""
    for dtype in torch.uint8, torch.float32:
        count = source.count(400 if dtype == torch.uint8 else 100, least=4) * workloads.PHOTO_BATCH
        dataset = workloads.Computed(partial(_sleep, torch.ones(3, 224, 224, dtype=dtype)), count)
        stock, rows = TfmdDL(dataset, bs=workloads.PHOTO_BATCH, num_workers=0), contenders.available()
        loaders = {row: rows[row](stock, 2 * given.workers) for row in ("stock fork", "spawn") if row in rows}
        speeds, cpu = epochs(loaders, given.repeats)
        yield f"items that only sleep, {dtype}, items/s", speeds
        yield f"items that only sleep, {dtype}, ms of the main process's CPU a batch", cpu


def _slow_read(index: int) -> tuple[int]:
    time.sleep(0.01)
    return (index,)


class _Yielding:
    def __init__(self, length: int) -> None:
        self.length = length

    def __iter__(self) -> Any:
        yield from range(self.length)


def in_step(given: Namespace, source: workloads.Source) -> Tables:
    """A sampler that yields as it goes, so that each batch is split among the workers that we choose."""
    dataset = workloads.Computed(_slow_read, length := source.count(960, least=64))
    stock = torch.utils.data.DataLoader(dataset, 16, sampler=_Yielding(length))
    ours = {strategy: WinTorchDL.from_dl(stock, strategy=strategy) for strategy in ("auto", "spawn")}
    for loader in ours.values():
        list(loader)  # which shows that items wait, and so adds workers
        loader.start_workers()
    named = {f"{strategy}, {loader.plan.num_workers} workers": loader for strategy, loader in ours.items()}
    yield (
        "a sampler in step, items that sleep 10 ms, items/s",
        epochs({"stock serial": stock, **named}, given.repeats)[0],
    )


def busy(given: Namespace, source: workloads.Source) -> Tables:
    """A first epoch from a cold start, while another program keeps every core busy."""

    class Slow:  # which travels by value, so that the workers import torch and not all of this benchmark
        def __len__(self) -> int:
            return count

        def __getitem__(self, index: int) -> int:
            time.sleep(0.05)
            return index

    count, shares = source.count(600, least=8), []
    loops = [subprocess.Popen([sys.executable, "-c", _BUSY_LOOP]) for _ in range(psutil.cpu_count() or 1)]
    try:
        for _ in range(given.repeats):
            winloaders.shutdown()
            loader = WinTorchDL(Slow(), 8, strategy="spawn", num_workers=4)
            batches = len(list(loader))
            shares.append(100 * loader._planner.usage.from_workers / batches)
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()
    yield f"a first epoch of {count} items of 50 ms on a busy machine, %", {"from 4 workers": summary(shares)}


_BUSY_LOOP = "import time; end = time.time() + 600\nwhile time.time() < end: pass"

_LARGE_ITEMS = """
import sys, threading, time, psutil, torch

class Volumes:
    def __len__(self):
        return int(sys.argv[2])

    def __getitem__(self, index):
        return torch.rand(int(sys.argv[3]) // 4), index

def used():
    return psutil.virtual_memory().total - psutil.virtual_memory().available

def watch():
    while True:
        peak[0] = max(peak[0], used())
        time.sleep(0.01)

if __name__ == "__main__":
    before, peak = used() - psutil.Process().memory_full_info().uss, [0]
    threading.Thread(target=watch, daemon=True).start()
    keywords = {"batch_size": 4, "num_workers": int(sys.argv[4])}
    if sys.argv[1].startswith("stock"):
        loader = torch.utils.data.DataLoader(Volumes(), **keywords, multiprocessing_context=sys.argv[1].split()[1])
    else:
        from winloaders import WinTorchDL

        loader = WinTorchDL(Volumes(), **keywords, strategy=sys.argv[1])
        loader.start_workers()
    for _ in range(2):
        for batch in loader:
            time.sleep(float(sys.argv[5]))
    print((peak[0] - before) / 2**20)
"""


def large_items(given: Namespace, source: workloads.Source) -> Tables:
    """The peak memory of the whole machine over two epochs, each in a program of its own."""
    script, size = source.scratch / "large_items.py", source.count(50_000_000)
    script.write_text(_LARGE_ITEMS)

    def peak(row: str, step: float) -> float:
        command = [sys.executable, script, row, *map(str, (source.count(48, least=8), size, given.workers, step))]
        return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    rows = ["stock fork", "fork"] * (sys.platform == "linux") + ["stock spawn", "spawn"]
    rows = [row for row in rows if row in (given.rows or [row])] or rows[:1]
    for step in 0, 0.6 * source.size:  # the loop is quicker than the workers, or slower
        trials = {row: partial(peak, row, step) for row in rows}
        yield (
            f"peak memory with items of {size / 1e6:g} MB and steps of {step:g} s, MiB",
            interleaved(trials, given.repeats),
        )


class _Captioned:
    """Each item uses an object that can't be pickled for a moment, and then decodes a photo."""

    def __init__(self, files: list[Any]) -> None:
        self.files = files
        self.tokenizer = hashlib.md5(b"vocabulary")

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[str, torch.Tensor]:
        tokens = self.tokenizer.hexdigest()
        with Image.open(self.files[index]) as photo:
            return tokens, torch.from_numpy(np.array(photo.convert("RGB").resize((224, 224))))


def fallback(given: Namespace, source: workloads.Source) -> Tables:
    """A pipeline that asks for spawned workers, and ends on threads."""
    dataset = _Captioned(source.files(source.count(1536)))
    ours = WinTorchDL(dataset, 32, strategy="spawn", num_workers=given.workers)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", WorkerFallbackWarning)
        list(ours)
    loaders = {"stock serial": torch.utils.data.DataLoader(dataset, 32), ours.plan.strategy: ours}
    yield "photos beside an object that can't be pickled, items/s", epochs(loaders, given.repeats)[0]
