"""`kill` fits once to the end, and once until it is killed. `resume` goes on from there. Each logs its batches."""

import json
import sys

import psutil
from fastai.basics import *

from winloaders import *


class Points:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return tensor([index, random.random()]), torch.zeros(1)


def fit(mode, seed, **options):
    class Log(Callback):
        order = 99

        def after_batch(self):
            with open(f"{mode}.log", "a") as log:
                print(json.dumps([self.epoch, self.x.tolist()]), file=log)
            if mode == "kill" and self.training and (self.epoch, self.iter) == (1, 3):
                torch.save({"epoch": self.epoch, "loaders": self.dls.state_dict()}, "checkpoint.pt")
                psutil.Process().kill()

    set_seed(seed)
    dls = WinDataLoaders.from_dsets(Points(40), Points(8), bs=4, after_batch=lambda b: b + torch.rand(()), **options)
    model = nn.Sequential(nn.Dropout(), nn.Linear(2, 1))
    learn, epoch = Learner(dls, model, MSELossFlat(), cbs=Log()), 0
    if mode == "resume":
        saved = torch.load("checkpoint.pt", weights_only=True)
        dls.load_state_dict(saved["loaders"])
        epoch = saved["epoch"]
    learn.fit(3, 1e-4, start_epoch=epoch)


if sys.argv[1] == "kill":
    fit("whole", seed=0, num_workers=0)
    fit("kill", seed=0, strategy="threads", num_workers=3)
else:
    fit("resume", seed=1, strategy="fork" if sys.platform == "linux" else "spawn", num_workers=2)
