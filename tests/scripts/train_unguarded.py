"""A user's script with no `__main__` guard. Usage: train_unguarded.py PHOTOS STRATEGY"""

import os
import sys

from fastai.vision.all import *

from winloaders import *

photos, strategy = sys.argv[1:]
with open("top level", "a") as log:
    log.write("ran\n")


def brighten(amount):
    def apply(image: TensorImage):
        Path(f"made by {os.getpid()}").touch()
        return image.clamp(max=255 - amount) + amount

    apply.order = 9
    return apply


class Mirror(Transform):
    order, split_idx = 8, 0

    def encodes(self, image: TensorImage):
        return image.flip(-1) if random.random() < 0.5 else image


dls = WinImageDataLoaders.from_name_func(
    ".",
    get_image_files(photos),
    lambda name: len(name) % 2,
    item_tfms=[Resize(32), Mirror(), brighten(5), lambda item: item],
    batch_tfms=[*aug_transforms(), Normalize.from_stats(*imagenet_stats)],
    bs=16,
    strategy=strategy,
    num_workers=2,
)
dls.start_workers()
model = nn.Sequential(ConvLayer(3, 8, stride=2), nn.AdaptiveAvgPool2d(1), Flatten(), nn.Linear(8, 2))
learn = Learner(dls, model, metrics=accuracy)
learn.lr_find(num_it=30, show_plot=False)
learn.fit_one_cycle(2)
workers = {path.name for path in Path().glob("made by *")} - {f"made by {os.getpid()}"}
print("result:", dls.train.plan.strategy, dls.valid.plan.strategy, len(workers), math.isfinite(learn.final_record[0]))
