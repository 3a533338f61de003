"""Nothing that is off the CPU goes to a worker. The `meta` device stands in for a GPU."""

import os

import pytest
import torch
from fastai.learner import Learner
from fastai.vision.all import Normalize, Resize, aug_transforms, imagenet_stats, parent_label
from fasttransform import Transform
from support import PROCESSES, Items, started, values
from torch import nn

from winloaders import WinDL, WinImageDataLoaders, WinTorchDL, WorkerFallbackWarning

pytestmark = pytest.mark.fastai
DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.cuda)]


class MustStay(Transform):
    def __init__(self, device):
        self.mean = torch.zeros(1, device=device)

    def __reduce__(self):
        raise AssertionError("after_batch was pickled")


class KeepsLoader(Transform):
    def setups(self, loader):
        self.loader = loader


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("strategy", PROCESSES)
def test_after_batch_stays_however_the_loader_is_reached(strategy, device, witness):
    def make(index):
        assert strategy == "fork" or witness.main[0] == os.getpid() or not torch.cuda.is_initialized()
        return witness(index + dl.bs)

    transforms = {"after_item": KeepsLoader(), "after_batch": MustStay(device)}
    dl = WinDL(Items(make), bs=4, strategy=strategy, num_workers=2, **transforms)
    unfinished = iter(started(dl))
    next(unfinished)
    assert values(dl) == list(range(4, 68))
    unfinished.close()
    witness.confirm(strategy)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("strategy", PROCESSES)
def test_an_item_transform_that_holds_a_device_tensor_ends_on_threads(strategy, device, witness):
    weights = torch.ones(3, device=device)
    dl = WinDL(Items(lambda index: witness(index * len(weights + 1))), bs=4, strategy=strategy, num_workers=2)
    with pytest.warns(WorkerFallbackWarning, match=f"weights.* is on {device}"):
        assert values(dl) == list(range(0, 192, 3))
    witness.confirm("threads")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("strategy", PROCESSES)
def test_items_made_on_a_device_end_on_threads(strategy, device):
    dl = WinTorchDL(Items(lambda index: torch.ones(2, device=device)), 4, strategy=strategy, num_workers=2)
    with pytest.warns(WorkerFallbackWarning):
        assert [batch.device.type for batch in started(dl)] == [device] * 16
    assert dl.plan.strategy == "threads"


@pytest.mark.cuda
def test_training_on_a_gpu_with_spawned_workers(files, witness):
    def no_cuda_in_workers(item):
        assert os.getpid() == witness.main[0] or not torch.cuda.is_initialized()
        return witness(item)

    transforms = {
        "item_tfms": [Resize(32), no_cuda_in_workers],
        "batch_tfms": [*aug_transforms(), Normalize.from_stats(*imagenet_stats)],
    }
    dls = WinImageDataLoaders.from_path_func(
        ".", files, parent_label, bs=4, strategy="spawn", num_workers=2, **transforms
    )
    learn = Learner(started(dls), nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, dls.c))).to_fp16()
    learn.fit(2)
    assert dls.one_batch()[0].is_cuda and torch.isfinite(learn.recorder.losses[-1])
    witness.confirm("spawn")


@pytest.mark.cuda
def test_pin_memory_pins():
    dl = started(WinTorchDL(Items(abs), 4, pin_memory=True, strategy="spawn", num_workers=2))
    assert all(batch.is_pinned() for batch in dl)
