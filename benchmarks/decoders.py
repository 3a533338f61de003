"""Peers that decode and resize with code of their own. They give batches of fastai's shape, but not its pixels."""

import copy
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from fastai.data.load import DataLoader
from torchvision.io import decode_image
from torchvision.transforms import v2
from workloads import STATISTICS

SIZE = 224


class _Decoded:
    def __init__(self, loader: DataLoader) -> None:
        self.files, self.resize = list(map(str, loader.items)), v2.Resize((SIZE, SIZE))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = decode_image(self.files[index], "RGB")
        side = min(image.shape[1:])
        top, left = (random.randint(0, length - side) for length in image.shape[1:])
        return self.resize(image[:, top : top + side, left : left + side]), 0


class Torchvision:
    """`decode_image`, a square crop and `v2.Resize`, in torch's persistent workers."""

    def __init__(self, loader: DataLoader, workers: int) -> None:
        self.batches = torch.utils.data.DataLoader(
            _Decoded(loader), loader.bs, shuffle=True, drop_last=True, num_workers=workers, persistent_workers=True
        )

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def native_folder(folder: Any) -> Any:
    """An `ImageFolder` like the workload's, rewritten as torchvision advises for speed."""
    made = copy.copy(folder)
    steps = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    made.loader, made.transform = partial(decode_image, mode="RGB"), v2.Compose([*steps, v2.Normalize(*STATISTICS)])
    return made


class SpdlFfmpeg:
    """SPDL's threads, in which FFmpeg decodes, crops the centre and resizes."""

    def __init__(self, loader: DataLoader, workers: int) -> None:
        self.files, self.batch_size, self.workers = list(map(str, loader.items)), loader.bs, workers

    def __iter__(self) -> Iterator[Any]:
        import spdl.io
        from spdl.pipeline import PipelineBuilder

        side = "min(iw\\,ih)"
        steps = f"crop={side}:{side},scale={SIZE}:{SIZE}:flags=bilinear,format=pix_fmts=rgb24"

        def decode(file: str) -> Any:
            return spdl.io.decode_packets(spdl.io.demux_image(file), filter_desc=steps)

        def collate(frames: list[Any]) -> torch.Tensor:
            return spdl.io.to_torch(spdl.io.convert_frames(frames))

        spdl.io.demux_image(self.files[0])  # SPDL aborts if two threads are its first users
        builder = PipelineBuilder().add_source(random.sample(self.files, len(self.files)))
        builder = builder.pipe(decode, concurrency=self.workers).aggregate(self.batch_size, drop_last=True)
        pipeline = builder.pipe(collate).add_sink(2 * self.workers).build(num_threads=self.workers + 1)
        with pipeline.auto_stop():
            for images in pipeline.get_iterator(timeout=120):
                yield images.permute(0, 3, 1, 2), torch.zeros(len(images))
