"""What a student sees when something is wrong or slow: prompts, tracebacks, the workers' state, and advice."""

import subprocess
import sys
import time
import traceback
import warnings

import pytest
import torch
from fastai.vision import all as vision
from support import PROCESSES, STRATEGIES, WORKERS, Items, alive, eventually, started, values
from torch import nn

from winloaders import AutoWorkersCallback, LoaderStatsCallback, WinDataLoaders, WinTorchDL, shutdown
from winloaders.cache.store import Store
from winloaders.options import Options

pytestmark = pytest.mark.fastai

STOPS = """
import os, sys
from winloaders import WinTorchDL
class Numbers:
    def __len__(self): return 64
    def __getitem__(self, index):
        if index in (1, 41):
            breakpoint()
        open(f"{strategy} {os.getpid()}", "w").close()
        return index
for strategy in sys.argv[1:]:
    loader = WinTorchDL(Numbers(), 4, strategy=strategy, num_workers=2)
    loader.start_workers()
    print("sum", sum(int(batch.sum()) for batch in loader), loader.plan.strategy, os.getpid())
"""


@pytest.mark.program
@pytest.mark.core
def test_a_breakpoint_gives_one_prompt_in_the_users_frame(tmp_path):
    (tmp_path / "stops.py").write_text(STOPS)
    typed = "p ('at', index, os.getpid())\nc\n" * 2 * len(WORKERS)
    command = [sys.executable, "stops.py", *WORKERS]
    result = subprocess.run(command, input=typed, cwd=tmp_path, capture_output=True, text=True, timeout=250)
    main = result.stdout.split()[-1]
    assert result.stderr == "" and result.stdout.count("__getitem__()") == 2 * len(WORKERS)
    assert [result.stdout.count(f"('at', {index}, {main})") for index in (1, 41)] == [len(WORKERS)] * 2
    assert all(f"sum 2016 {strategy}" in result.stdout for strategy in WORKERS)
    assert len(list(tmp_path.glob("spawn *"))) > 1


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


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_traceback_is_no_longer_than_stocks_and_ends_in_the_transform(strategy, files):
    bad = vision.PILImage.create(files[30]).getpixel((0, 0))

    class Buggy(vision.Transform):
        order = -1

        def encodes(self, image: vision.PILImage):
            mine = image.getpixel((0, 0))
            return image if mine != bad else mine[3]

    def error_of(**options):
        learn = vision.Learner(photo_loaders(files, [Buggy()], **options), small_model())
        with pytest.raises(IndexError) as raised:
            learn.fit(3)
        return raised.value

    ours, stock = error_of(strategy=strategy), error_of()
    *_, (frame, _) = frames = list(traceback.walk_tb(ours.__traceback__))
    assert frame.f_locals["mine"] == bad and sum("winloaders" in frame.f_globals["__name__"] for frame, _ in frames) < 2
    assert len("".join(traceback.format_exception(ours)).splitlines()) <= len(
        "".join(traceback.format_exception(stock)).splitlines()
    )


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.restarts
def test_the_explanation_has_the_workers_state_and_they_leave_when_told(witness):
    shutdown()
    loader = WinTorchDL(Items(witness), 4, strategy="spawn", num_workers=1, idle_minutes=0.02)
    assert "1 spawned worker (stopped)" in loader.explain_workers()
    batches = iter(loader)
    values(next(batches) for _ in range(6))
    assert "(starting, " in loader.explain_workers()
    del batches
    assert values(started(loader)) == list(range(64))
    assert int(loader.explain_workers().partition("(running, ")[2].split()[0]) > 50
    assert "running" in loader.explain_workers()._repr_html_()
    [worker] = witness.confirm("spawn")
    assert eventually(lambda: not alive(worker)) and eventually(lambda: "(stopped)" in loader.explain_workers())
    assert values(started(loader)) == list(range(64)) and witness.confirm("spawn")


@pytest.mark.parametrize("strategy", ["threads", PROCESSES[0]])
def test_workers_that_last_one_epoch_run_during_it(strategy):
    batches = iter(loader := started(WinTorchDL(Items(abs), 4, strategy=strategy, num_workers=2)))
    assert values(next(batches) for _ in range(8)) and "(running, " in loader.explain_workers()
    assert values(batches) and ("(stopped)" in loader.explain_workers() or strategy == "spawn")


def from_storage(file):
    time.sleep(0.03)
    return file


def blur(image: vision.PILImage):
    end = time.thread_time() + 0.03
    while time.thread_time() < end:
        pass
    return image


def warp(batch: vision.TensorImage):
    time.sleep(0.12)
    return batch


class Heavy(nn.Module):
    def forward(self, batch):
        time.sleep(0.12)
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


def test_a_stock_loaders_batch_transforms_dont_count_as_waiting(files, capsys):
    learn = vision.Learner(photo_loaders(files[::3], batch_tfms=[warp]), small_model(), cbs=LoaderStatsCallback())
    learn.fit(1)
    assert "The largest stage is batch transforms" in capsys.readouterr().out and learn.recorder.values[0][-1] < 0.5


@pytest.mark.parametrize("option", ["cache_images", "fast_images"])
def test_an_image_option_says_once_that_get_x_hinders_it(option, files):
    dls = photo_loaders(files, get_x=lambda file: vision.PILImage.create(file), num_workers=0, **{option: True})
    with pytest.warns(RuntimeWarning, match=f"{option} .*given a PILImage.*Have get_x return") as said:
        list(dls.train), list(dls.valid), list(dls.train)
    assert len(said) == 1


@pytest.mark.parametrize("word", ["ram", "disk"])
def test_ultralytics_words_for_a_cache_mean_the_usual_place(word, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dls = photo_loaders(files, num_workers=0, cache_images=word)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        list(dls.valid)
    assert not list(tmp_path.iterdir()) and Store().usage()[0] == len(dls.valid_ds)
    assert Options(cache_images=f"./{word}").cache_images == str(tmp_path / word)
