"""What the tests of `ResumeCallback` share."""

from contextlib import contextmanager

import torch
from fastai.basics import Callback, CrossEntropyLossFlat, DataLoaders, Learner, params, set_seed
from fastai.callback.progress import CSVLogger
from support import Items
from torch import nn

from winloaders import AutoWorkersCallback, ResumeCallback
from winloaders.core.system.wrapping import Wrapped
from winloaders.resume import run_of_fits as run


class Killed(BaseException):
    pass


class Killer:
    """Logs the training batches, and ends the run at one of its events. A checkpoint holds nothing of it."""

    def __init__(self, at=None):
        self.at, self.events, self.seen = at, 0, []

    def may_kill(self):
        self.events += 1
        if self.events - 1 == self.at:
            raise Killed

    def callback(self):
        killer = self

        class Kill(Callback):
            order = 5

            def after_pred(self):
                if self.training and not hasattr(self.learn, "lr_finder"):
                    killer.seen.append((self.n_epoch, self.epoch, self.iter))
                killer.may_kill()

            def before_fit(self):
                killer.may_kill()

            after_epoch = before_fit

        return Kill()


@contextmanager
def process(ends_cleanly=False):
    """The block stands for a process of its own. Unless it ends cleanly, it is killed: at its end, if not before."""
    run.runs.clear()
    logs = []

    def note_log(before_fit, logger, arguments, keywords):
        before_fit()
        logs.append(vars(logger).get("file"))

    try:
        with Wrapped([(CSVLogger, "before_fit")], note_log):
            yield
        for each in run.runs.values() if ends_cleanly else ():
            each.end()
    except Killed:
        pass
    finally:
        run.runs.clear()
        for file in filter(None, logs):  # as the OS would. Otherwise a later test gets a ResourceWarning
            file.close()


def point(index):
    return torch.tensor([index / 20, index % 3]) + torch.randn(2) / 10, index % 2


def make_learner(folder, killer=None, *callbacks, seed=0, dls=None, width=8, dropout=0.5, every=2, **options):
    """With its own data, a fit has an event as it begins, and eight for each epoch, of which five are training's.

    `every=None` gives the reference, which has no `ResumeCallback`. Its items still get a seed each."""
    if seed is None:
        torch.seed()
    else:
        set_seed(seed)
    dls = dls() if dls else DataLoaders.from_dsets(Items(point, 20), Items(point, 8), bs=4, num_workers=0)
    getattr(dls, "n_inp", None)  # fastai may make an item to learn it, which draws
    body = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Dropout(dropout))
    callbacks += (killer.callback(),) if killer else ()
    callbacks += (ResumeCallback(every_batches=every) if every else AutoWorkersCallback(num_workers=0),)
    options = {"loss_func": CrossEntropyLossFlat(), "splitter": lambda model: list(map(params, model)), **options}
    return Learner(dls, nn.Sequential(body, nn.Linear(width, 2)), path=folder, cbs=list(callbacks), **options)


def weights(learn):
    return {name: tensor.clone() for name, tensor in learn.model.state_dict().items()}


def saved_files(folder):
    """What the script has written, without the checkpoint and the times in its log."""
    found = {}
    for file in sorted(folder.rglob("*.pth")):
        found[file.name] = _comparable(torch.load(file, weights_only=False))
    for file in sorted(folder.glob("*.csv")):
        found[file.name] = [line.rpartition(",")[0] for line in file.read_text().splitlines()]
    return found


def _comparable(value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _comparable(value[key]) for key in sorted(value, key=str)}
    if hasattr(value, "__iter__") and not isinstance(value, str):
        return list(map(_comparable, value))
    return value
