"""The limits: jobs too small for workers, the most that the main process can take, and work that can't overlap."""

import hashlib
import time
import warnings
from argparse import Namespace
from functools import partial
from typing import Any

import contenders
import numpy as np
import torch
import workloads
from fastai.data.core import TfmdDL
from fastai.vision.augment import Resize
from measure import Tables, epochs, interleaved, seconds
from PIL import Image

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
