"""The slowest stage of a fit is named, with advice that fits it."""

import time

import pytest
import torch
from fastai.vision import all as vision
from photo_fits import photo_loaders, small_model
from support import Items
from torch import nn

from winloaders import AutoWorkersCallback, LoaderStatsCallback, WinTorchDL
from winloaders.profiling import stages

pytestmark = pytest.mark.fastai


def from_storage(file):
    time.sleep(0.03)
    return file


def blur(image: vision.PILImage):
    end = time.thread_time() + 0.03
    while time.thread_time() < end:
        pass
    return image


def warp(batch: vision.TensorImage):
    time.sleep(0.4)  # so that loading stays a small share on a busy machine
    return batch


class Heavy(nn.Module):
    def forward(self, batch):
        time.sleep(0.4)  # so that loading stays a small share on a busy machine
        return batch


SLOW = {
    "opening": ({"get_x": from_storage}, (), "num_workers="),
    "blur": ({"item_tfms": [blur]}, (), "num_workers"),
    "batch transforms": ({"batch_tfms": [warp]}, (), "workers can't help. The slowest is warp"),
    "the model": ({}, (Heavy(),), "Loading isn't the limit"),
}


@pytest.mark.slow
@pytest.mark.parametrize("stage", SLOW)
def test_the_slow_stage_is_named(stage, files, capsys):
    slow, layers, advised = SLOW[stage]
    callbacks = AutoWorkersCallback(num_workers=0), LoaderStatsCallback()
    learn = vision.Learner(photo_loaders(files[::3], **slow), small_model(*layers), cbs=callbacks)
    learn.fit(1)
    said = capsys.readouterr().out
    assert f"The largest stage is {stage}." in said and advised in said and "_images" not in said
    assert (learn.recorder.values[0][-1] > 0.5) == (stage in ("opening", "blur"))
    assert {"opening", "Resize", "collation", "batch transforms", "the model"} <= {*learn.loader_stats.shares.index}
    assert len(learn.loader_stats.plot_stages(ax=vision.plt.Figure().subplots()).patches) > 5

    before = [part.clone() for part in learn.model.parameters()]
    table = learn.auto_workers.benchmark_workers(["threads"], [1], seconds=0.05)
    assert f"The largest stage is {stage}." in capsys.readouterr().out and table.stages.idxmax() == stage
    assert all(map(torch.equal, before, learn.model.parameters()))


@pytest.mark.parametrize(
    "idle, waiting", [(time.perf_counter, {"opening"}), (lambda: 0, set())], ids=["idle", "loaded"]
)
def test_a_stage_only_waits_on_storage_if_a_core_is_idle_meanwhile(idle, waiting, monkeypatch):
    monkeypatch.setattr(stages, "idle_seconds", idle)
    loader = WinTorchDL(Items(from_storage), 8, num_workers=0)
    assert stages.time_stages(loader, seconds=1, travels=False).waiting == waiting


def test_a_stock_loaders_batch_transforms_dont_count_as_waiting(files, capsys):
    learn = vision.Learner(photo_loaders(files[::3], batch_tfms=[warp]), small_model(), cbs=LoaderStatsCallback())
    learn.fit(1)
    assert "The largest stage is batch transforms" in capsys.readouterr().out and learn.recorder.values[0][-1] < 0.5
