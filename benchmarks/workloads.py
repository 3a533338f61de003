"""The data and item pipelines that every contender loads. Each function gives a stock fastai `DataLoaders`."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fastai.data.core import DataLoaders
from fastai.data.transforms import get_image_files, parent_label
from fastai.vision.augment import Resize
from fastai.vision.data import ImageDataLoaders, SegmentationDataLoaders
from PIL import Image

BATCH_SIZE = 32


def images(files: list[Path], valid_pct: float = 0.2, bs: int = BATCH_SIZE, **keywords: Any) -> DataLoaders:
    keywords = {"item_tfms": Resize(224), "device": "cpu", **keywords}
    return ImageDataLoaders.from_path_func(".", files, parent_label, valid_pct, 0, bs=bs, num_workers=0, **keywords)


def photos(folder: Path, scratch: Path, **keywords: Any) -> DataLoaders:
    """The folder's photos with `Resize(224)`."""
    return images(list(get_image_files(folder)), **keywords)


def large_photos(folder: Path, scratch: Path) -> DataLoaders:
    """Eight of the photos enlarged to 12 megapixels, each used five times."""
    files = []
    for number, file in enumerate(get_image_files(folder)[:8]):
        files.append(scratch / f"class {number % 2}" / f"{number}.jpg")
        files[-1].parent.mkdir(exist_ok=True)
        Image.open(file).convert("RGB").resize((4000, 3000)).save(files[-1], quality=90)
    return images(files * 5, bs=4)


def _mask_of(scratch: Path, file: Path) -> Path:
    return scratch / f"{file.parent.name} {file.stem}.png"


def segmentation(folder: Path, scratch: Path) -> DataLoaders:
    """The photos, with masks of their bright parts."""
    files = get_image_files(folder)
    for file in files:
        Image.open(file).convert("L").point(lambda shade: shade > 128).save(_mask_of(scratch, file))
    keywords = {"codes": ["dark", "light"], "item_tfms": Resize(224), "bs": BATCH_SIZE, "num_workers": 0}
    return SegmentationDataLoaders.from_label_func(".", files, partial(_mask_of, scratch), device="cpu", **keywords)


class Computed:
    """A dataset whose items are `(make(index), label)`."""

    def __init__(self, make: Callable[[int], torch.Tensor], count: int) -> None:
        self.make, self.count = make, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.make(index), index % 2


def _loaders(dataset: Any, bs: int = BATCH_SIZE) -> DataLoaders:
    return DataLoaders.from_dsets(dataset, bs=bs, num_workers=0)


def _hold_the_gil(index: int) -> torch.Tensor:
    return torch.tensor([sum((index + step) % 7 for step in range(60_000))])


def gil_bound(folder: Path, scratch: Path) -> DataLoaders:
    """A loop in pure Python for each item."""
    return _loaders(Computed(_hold_the_gil, 384))


def _wait(index: int) -> torch.Tensor:
    time.sleep(0.005)
    return torch.full((1024,), index)


def slow_storage(folder: Path, scratch: Path) -> DataLoaders:
    """A wait of 5 ms for each item."""
    return _loaders(Computed(_wait, 256))


def tiny_items(folder: Path, scratch: Path) -> DataLoaders:
    """Rows of a `TensorDataset`."""
    return _loaders(torch.utils.data.TensorDataset(torch.rand(32_000, 16), torch.zeros(32_000)), bs=64)


def tiny_own_items(folder: Path, scratch: Path) -> DataLoaders:
    """The same rows through a dataset class of the user's, whose items must be seeded."""
    return _loaders(Computed(torch.rand(32_000, 16).__getitem__, 32_000), bs=64)


ALL = {
    workload.__name__: workload
    for workload in (photos, large_photos, segmentation, gil_bound, slow_storage, tiny_items, tiny_own_items)
}
