"""Write a portable export for this OS, and check those of other systems. Usage: exchange_exports.py FOLDER"""

import os
import sys

from fastai.vision.all import *

import winloaders
from winloaders.demo import write_sample_photos

os.chdir(sys.argv[1])
if not Path("photos").exists():
    write_sample_photos(Path("photos"), count=10)
files = sorted(get_image_files("photos"))


def predictions(learn):
    with learn.no_bar():
        return learn.get_preds(dl=learn.dls.test_dl(files, with_labels=True, num_workers=0))


for export in Path().glob("*.pkl"):
    if export.stem != sys.platform:
        (ours, labels), (theirs, their_labels) = predictions(load_learner(export)), torch.load(f"{export.stem}.pt")
        assert torch.allclose(ours, theirs, atol=1e-4) and labels.tolist() == their_labels.tolist()
        print(f"The export from {export.stem} gives the same predictions on {sys.platform}.")

dls = winloaders.WinImageDataLoaders.from_path_func(
    ".", files, lambda file: file.parent.name, item_tfms=Resize(32), bs=4, strategy="threads"
)
learn = Learner(dls, nn.Sequential(nn.AdaptiveAvgPool2d(2), Flatten(), nn.Linear(12, 2)))
with learn.no_bar(), learn.no_logging():
    learn.fit(1)
learn.export(f"{sys.platform}.pkl", pickle_module=winloaders.portable)
torch.save([part.as_subclass(Tensor) for part in predictions(learn)], f"{sys.platform}.pt")
