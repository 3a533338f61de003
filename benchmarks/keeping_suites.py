"""What `@cached` and `ResumeCallback` cost."""

import os
import time
from argparse import Namespace
from functools import partial

import workloads
from fastai.vision.all import Learner, resnet18
from measure import Tables, interleaved, seconds, summary

from winloaders import ResumeCallback, WinDataLoaders, WinTorchDL, cached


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
    """The callback's time in a ResNet-18 fit with Adam, beside the five minutes between two saves."""
    spent: dict[str, list[float]] = {"before_fit": [], "after_batch": [], "after_fit": []}

    class Timed(ResumeCallback):
        def __call__(self, event: str) -> None:
            spent.get(event, []).append(seconds(partial(super().__call__, event)))

    dls = WinDataLoaders.from_dls(workloads.images(source.files(10), bs=4), num_workers=0)
    learn = Learner(dls, resnet18(num_classes=dls.c), path=source.scratch, cbs=Timed())
    with learn.no_bar(), learn.no_logging():
        for _ in range(given.repeats):
            learn.fit(1)
    names = {"before_fit": "a fit's start", "after_batch": "a batch without a save", "after_fit": "a save"}
    rows = {names[event]: summary(found) for event, found in spent.items()}
    yield "ResumeCallback with ResNet-18, s", {"the default interval": summary([300]), **rows}
