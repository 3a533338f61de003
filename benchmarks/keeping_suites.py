"""What `@cached` and `ResumeCallback` cost."""

import os
import time
from argparse import Namespace
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from unittest import mock

import workloads
from fastai.vision.all import Learner, resnet18
from measure import Tables, interleaved, seconds, summary

from winloaders import ResumeCallback, WinDataLoaders, WinTorchDL, cached
from winloaders.resume.fit import Fit


def _five_milliseconds(index: int) -> int:
    end = time.thread_time() + 0.005
    while time.thread_time() < end:
        pass
    return index


class _Cached:
    def __init__(self, count: int, check: bool) -> None:
        self.count, self.read = count, cached(_five_milliseconds, check=check)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        return self.read(index)


def hits(given: Namespace, source: workloads.Source) -> Tables:
    """Epochs of a cached function that takes 5 ms, with and without its check on itself."""
    os.environ["WINLOADERS_CACHE_DIR"], count = str(source.scratch), source.count(2000, least=32)
    for strategy in "serial", "spawn":
        options = {"strategy": strategy, "num_workers": given.workers}
        loaders = {f"check={check}": WinTorchDL(_Cached(count, check), 32, **options) for check in (False, True)}
        for loader in loaders.values():
            loader.start_workers()
            list(loader), list(loader)
        trials = {name: lambda made=made: 1000 * seconds(partial(list, made)) / count for name, made in loaders.items()}
        yield f"a cached epoch of {count}, {strategy}, ms for a hit", interleaved(trials, given.repeats)


def checkpoints(given: Namespace, source: workloads.Source) -> Tables:
    """The callback's own time in one ResNet-18 fit with Adam. It saves in each epoch, however quick the machine."""
    spent: dict[str, list[float]] = defaultdict(list)

    def timed(method, name):
        def call(*arguments, **keywords):
            began = time.perf_counter()
            method(*arguments, **keywords)
            spent[name].append(time.perf_counter() - began)

        return mock.patch.object(Fit, method.__name__, call)

    dls = WinDataLoaders.from_dls(workloads.images(source.files(source.count(400, least=24)), bs=16), num_workers=0)
    callback = ResumeCallback(every_batches=len(dls.train))
    learn = Learner(dls, resnet18(num_classes=dls.c), path=source.scratch, cbs=callback)
    with ExitStack() as stack, learn.no_bar(), learn.no_logging():
        stack.enter_context(timed(Fit.__init__, "its start"))
        stack.enter_context(timed(Fit.save, "a save"))
        stack.enter_context(timed(Fit._end_epochs, "its end"))
        stack.enter_context(timed(Fit.finish, "its end"))
        whole = seconds(partial(learn.fit, source.count(5, least=1)))
    rows = {name: summary(times if name == "a save" else [sum(times)]) for name, times in spent.items()}
    yield "ResumeCallback with ResNet-18, s", {"the fit": summary([whole]), **rows}
