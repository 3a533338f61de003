"""Small loaders and a small model for photos."""

from fastai.vision import all as vision
from torch import nn

from winloaders import WinDataLoaders


def photo_loaders(files, item_tfms=(), batch_tfms=(), get_x=None, **options):
    block = vision.DataBlock(
        (vision.ImageBlock, vision.CategoryBlock),
        get_x=get_x,
        get_y=vision.parent_label,
        splitter=vision.RandomSplitter(seed=0),
        item_tfms=[vision.Resize(16), *item_tfms],
        batch_tfms=list(batch_tfms),
    )
    stock = block.dataloaders(files, bs=4, num_workers=0)
    return WinDataLoaders.from_dls(stock, **options) if options else stock


def small_model(*more):
    return nn.Sequential(*more, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 5))
