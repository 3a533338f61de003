"""The data and item pipelines that every contender loads. Each function gives a stock fastai `DataLoaders`."""

import os
import random
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import ColReader, get_image_files, parent_label
from fastai.text.core import BaseTokenizer
from fastai.text.data import TextBlock
from fastai.vision.augment import Resize
from fastai.vision.core import PILImage, PILImageBW
from fastai.vision.data import ImageBlock, ImageDataLoaders, SegmentationDataLoaders
from PIL import Image, ImageOps
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

BATCH_SIZE, PHOTO_BATCH = 32, 64
STATISTICS = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass(frozen=True)
class Source:
    """Where the photos are, a folder for made-up files, and how much of the full size to run."""

    folder: Path
    scratch: Path
    size: float = 1

    def count(self, full: int, least: int = 2 * BATCH_SIZE) -> int:
        return max(least, round(full * self.size))

    def files(self, count: int) -> list[Path]:
        """`count` photos from every class, each used several times if there are too few."""
        found = get_image_files(self.folder)
        return [found[number * len(found) // count] for number in range(count)]


def images(files: list[Path], valid_pct: float = 0.2, bs: int = BATCH_SIZE, **keywords: Any) -> DataLoaders:
    keywords = {"item_tfms": Resize(224), "device": torch.device("cpu"), **keywords}
    return ImageDataLoaders.from_path_func(".", files, parent_label, valid_pct, 0, bs=bs, num_workers=0, **keywords)


def photos(source: Source) -> DataLoaders:
    """Training epochs of 1,536 photos with `Resize(224)`."""
    return images(source.files(source.count(1920, least=2 * PHOTO_BATCH)), bs=PHOTO_BATCH)


def short_photos(source: Source) -> DataLoaders:
    """Training epochs of 320, where starting workers for each epoch takes much of the time."""
    return images(source.files(source.count(400)))


def large_files(source: Source) -> list[Path]:
    """24 photos of 12 megapixels. Each is a grid of 64 real photos."""
    tiles, draws, files = source.files(400), random.Random(0), []
    for number in range(source.count(24, least=2)):
        files.append(source.scratch / "large" / f"class {number % 2}" / f"{number}.jpg")
        if files[-1].exists():  # from an earlier suite
            continue
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        grid = Image.new("RGB", (4000, 3000))
        for corner in product(range(0, 4000, 500), range(0, 3000, 375)):
            grid.paste(ImageOps.fit(Image.open(draws.choice(tiles)).convert("RGB"), (500, 375)), corner)
        grid.save(files[-1], quality=90)
    return files


def large_photos(source: Source) -> DataLoaders:
    """Training epochs of 192 of those."""
    return images((large_files(source) * 10)[: source.count(240, least=5)], bs=source.count(16, least=2))


def image_folder(source: Source, version: str, count: int = 0, normalize: bool = True) -> ImageFolder:
    """1,536 photos, with the usual training transforms of torchvision's `version`."""
    module = {"v1": transforms, "v2": v2}[version]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*ToTensor")  # v2 deprecates it, but programs use it
        steps = [module.RandomResizedCrop(224), module.RandomHorizontalFlip(), module.ToTensor()]
    folder = ImageFolder(source.folder, module.Compose(steps + [module.Normalize(*STATISTICS)] * normalize))
    count = count or source.count(1536)
    folder.samples = [folder.samples[number * len(folder.samples) // count] for number in range(count)]
    return folder


class OwnPhotos:
    """The dataset that most people write, with the ImageNet transforms."""

    def __init__(self, files: list[Path]) -> None:
        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        self.files, self.transform = files, transforms.Compose([*steps, transforms.Normalize(*STATISTICS)])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.open(self.files[index]).convert("RGB")), index % 2


class OpenCvPhotos(OwnPhotos):
    """The same with `cv2.imread` and albumentations."""

    def __init__(self, files: list[Path]) -> None:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
        import albumentations as A
        from albumentations.pytorch import ToTensorV2

        steps = [A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.Normalize(), ToTensorV2()]
        self.files, self.transform = files, A.Compose(steps)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        import cv2

        image = cv2.cvtColor(cv2.imread(str(self.files[index])), cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"], index % 2


def awkward_images(source: Source) -> Iterator[tuple[str, DataLoaders]]:
    """The photos as they are, in grey, and at 32 by 32 pixels."""
    yield "colour", photos(source)
    originals = list(dict.fromkeys(source.files(source.count(400))))
    for name, mode, size, repeats in ("grey", "L", None, 5), ("tiny", "RGB", 32, 20):
        files = distinct(originals, source.scratch / name)
        for file in files:
            image = Image.open(file).convert(mode)
            (image.resize((size, size)) if size else image).save(file, quality=90)
        blocks = ImageBlock(PILImageBW if mode == "L" else PILImage), CategoryBlock
        block = DataBlock(blocks, get_y=parent_label, item_tfms=Resize(size or 224))
        yield name, block.dataloaders(files * repeats, bs=PHOTO_BATCH, num_workers=0, device="cpu")


def short_texts(count: int) -> DataLoaders:
    """A classifier's loaders, with that many training texts of up to 40 made-up words."""
    draws = random.Random(0)
    words = [f"word{number}" for number in range(2000)]
    texts = [" ".join(draws.choices(words, k=draws.randint(5, 40))) for _ in range(count * 5 // 4)]
    frame = pd.DataFrame({"text": texts, "label": [len(text) % 2 for text in texts]})
    blocks = TextBlock.from_df("text", tok=BaseTokenizer(), n_workers=0), CategoryBlock
    block = DataBlock(blocks, get_x=ColReader("text"), get_y=ColReader("label"))
    return block.dataloaders(frame, bs=64, num_workers=0, device="cpu")


def distinct(files: list[Path], folder: Path) -> list[Path]:
    """A copy of each of `files`, so that none is met twice in an epoch."""
    copies = [folder / file.parent.name / f"{number}{file.suffix}" for number, file in enumerate(files)]
    for file, copy in zip(files, copies):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    return copies


def _mask_of(scratch: Path, file: Path) -> Path:
    return scratch / f"{file.parent.name} {file.stem}.png"


def segmentation(source: Source) -> DataLoaders:
    """The photos, with masks of their bright parts."""
    files, scratch = source.files(source.count(400)), source.scratch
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


def gil_bound(source: Source) -> DataLoaders:
    """A loop in pure Python for each item."""
    return _loaders(Computed(_hold_the_gil, source.count(384)))


def _wait(index: int) -> torch.Tensor:
    time.sleep(0.005)
    return torch.full((1024,), index)


def slow_storage(source: Source) -> DataLoaders:
    """A wait of 5 ms for each item."""
    return _loaders(Computed(_wait, source.count(256)))


def tiny_items(source: Source) -> DataLoaders:
    """Rows of a `TensorDataset`."""
    count = source.count(32_000)
    return _loaders(torch.utils.data.TensorDataset(torch.rand(count, 16), torch.zeros(count)), bs=64)


def tiny_own_items(source: Source) -> DataLoaders:
    """The same rows through a dataset class of the user's, whose items must be seeded."""
    count = source.count(32_000)
    return _loaders(Computed(torch.rand(count, 16).__getitem__, count), bs=64)


@dataclass
class Annotation:
    id: int
    file: str
    box: list[float]


def _dicts(count: int) -> list[Any]:
    return [{"id": number, "file": f"{number}.jpg", "box": [number / 3, 1.0, 2.0, 3.0]} for number in range(count)]


RECORDS: dict[str, Callable[[int], Any]] = {
    "dicts": _dicts,
    "table rows": lambda count: pd.DataFrame({"label": range(count), "tags": [[n % 7, 3] for n in range(count)]}),
    "objects": lambda count: [Annotation(**fields) for fields in _dicts(count)],
    "tensors": lambda count: [torch.tensor([number, 1, 2, 3]) for number in range(count)],
}


def record_size(records: Any, index: int) -> torch.Tensor:
    return torch.tensor(len(repr(records.tags[index] if isinstance(records, pd.DataFrame) else records[index])))


ALL = {
    workload.__name__: workload
    for workload in (
        photos,
        short_photos,
        large_photos,
        segmentation,
        gil_bound,
        slow_storage,
        tiny_items,
        tiny_own_items,
    )
}
