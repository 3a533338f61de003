"""Make one stage slow, read what `LoaderStatsCallback` advises, follow that, and time the fit before and after."""

import argparse
import contextlib
import io
import re
import time
from pathlib import Path
from typing import Any

from fastai.vision.all import (
    CategoryBlock,
    ConvLayer,
    DataBlock,
    ImageBlock,
    Learner,
    PILImage,
    Resize,
    TensorImage,
    get_image_files,
    parent_label,
    resnet18,
)
from measure import interleaved, seconds
from PIL import ImageFilter
from torch import nn
from torchvision.transforms.functional import gaussian_blur

from winloaders import LoaderStatsCallback, WinDataLoaders


def from_a_share(file: Path) -> Path:
    time.sleep(0.04)
    return file


def denoise(image: PILImage):
    return PILImage(image.filter(ImageFilter.MedianFilter(5)))


def soften(batch: TensorImage):
    return gaussian_blur(batch, [31, 31])


def learner(files: list[Path], get_x=None, item=(), batch=(), large=False, **options: Any) -> Learner:
    transforms = {"item_tfms": [Resize(96), *item], "batch_tfms": list(batch)}
    block = DataBlock((ImageBlock, CategoryBlock), get_x=get_x, get_y=parent_label, **transforms)
    dls = WinDataLoaders.from_dblock(block, files, bs=16, **{"strategy": "spawn", "num_workers": 2, **options})
    dls.start_workers()
    small = nn.Sequential(ConvLayer(3, 8, stride=4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, dls.c))
    return Learner(dls, resnet18(num_classes=dls.c) if large else small)


# What makes a stage slow, the advice that is expected, and what following that changes.
CASES: dict[str, tuple[dict[str, Any], str, Any]] = {
    "opening": ({"get_x": from_a_share}, r"pass num_workers=(\d+)", lambda found: {"num_workers": int(found[1])}),
    "denoise": ({"item": [denoise], "num_workers": 0}, "take out num_workers=0", lambda _: {"num_workers": None}),
    "batch transforms": ({"batch": [soften]}, "slowest is soften: leave it out", lambda _: {"batch": []}),
    "the model": ({"large": True}, "a smaller model", lambda _: {"large": False}),
}


def fit(learn: Learner, *callbacks: Any) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as said:
        learn.fit(1, cbs=list(callbacks))
    return said.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="one subfolder a class")
    parser.add_argument("--items", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    files = sorted(get_image_files(given.photos))
    files = files[:: max(1, len(files) // given.items)]
    for stage, (slow, expected, follow) in CASES.items():
        before = learner(files, **slow)
        fit(before)
        report = "The time went on" + fit(before, LoaderStatsCallback()).partition("The time went on")[2]
        found = re.search(expected, report)
        assert found and f"The largest stage is {stage}." in report, report
        after = learner(files, **slow | follow(found))
        fit(after)
        trials = {"before": lambda learn=before: seconds(lambda: fit(learn))}
        trials["after"] = lambda learn=after: seconds(lambda: fit(learn))
        times = interleaved(trials, given.repeats)
        print(
            f"{report}Followed, an epoch is {times['before']['median'] / times['after']['median']:.2f} times as fast.\n"
        )


if __name__ == "__main__":
    main()
