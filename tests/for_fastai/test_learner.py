"""The whole Learner through each way in, exports, and the tools round it."""

import copy
import pickle
import time

import cloudpickle
import matplotlib
import pytest
import torch
from fastai.data.load import DataLoader
from fastai.text import core as text_core
from fastai.vision import all as vision
from support import Items, assert_same, children, run_python, started, values
from torch import nn

import winloaders
from winloaders import AutoWorkersCallback, LoaderStatsCallback, WinDataLoaders, WinDL, WinImageDataLoaders, WinTorchDL
from winloaders.core.job.seeding import GLOBAL_GENERATORS, get_state

matplotlib.use("Agg")
pytestmark = [pytest.mark.filterwarnings("ignore:load_learner"), pytest.mark.fastai]


def small_model(classes):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes)
    )


def stock_dls(files, folder, *item_tfms):
    vision.set_seed(0)
    transforms = {"item_tfms": [vision.Resize(16, "squish"), *item_tfms], "batch_tfms": vision.aug_transforms()}
    return vision.ImageDataLoaders.from_path_func(
        folder, files, vision.parent_label, valid_pct=0.5, bs=4, num_workers=0, **transforms
    )


def everything(learn, files):
    learn.lr_find(num_it=20, show_plot=False)
    learn.fine_tune(1, cbs=[vision.MixUp(), vision.EarlyStoppingCallback()])
    learn.to_bf16().fit(1)
    learn.to_fp32()
    test = learn.dls.test_dl(files, with_labels=True)
    results = [
        learn.validate()[0],
        learn.validate(dl=test)[0],
        learn.get_preds(),
        learn.get_preds(dl=test),
        learn.tta(n=1),
    ]
    results += [
        learn.predict(files[0]),
        vision.ClassificationInterpretation.from_learner(learn).confusion_matrix().tolist(),
    ]
    learn.dls.show_batch(), learn.show_results()
    vision.plt.close("all")
    return [*results, str(learn.summary()).partition("Optimizer")[0]]


@pytest.fixture
def switch():
    yield
    winloaders.disable()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["from_dls", "callback", "enable"])
def test_the_whole_learner_gives_stocks_results(way, files, tmp_path, witness, one_thread, switch):
    def run(convert=lambda dls: dls, callbacks=()):
        dls = convert(stock_dls(files, tmp_path, witness))
        learn = vision.Learner(dls, small_model(dls.c), cbs=list(callbacks))
        with learn.no_bar(), learn.no_logging():
            return everything(learn, files), learn

    expected, _ = run()
    options = {"strategy": "threads" if way == "callback" else "spawn", "num_workers": 2, "timeout": 100}
    if way == "enable":
        winloaders.enable(**options)
    convert = (lambda dls: WinDataLoaders.from_dls(dls, **options)) if way == "from_dls" else lambda dls: dls
    results, learn = run(convert, [AutoWorkersCallback(**options)] * (way == "callback"))
    assert_same(results, expected)
    assert (type(learn.dls.train) is vision.TfmdDL) == (way != "from_dls")
    witness.take()
    learn.get_preds(dl=learn.dls.test_dl(files))
    witness.confirm(options["strategy"])


def test_disable_undoes_enable_exactly(switch):
    owners = (DataLoader, vision.DataLoaders, vision.ImageDataLoaders, text_core)
    before = [dict(vars(owner)) for owner in owners]
    winloaders.enable()
    winloaders.enable(strategy="threads")
    assert "train: threads" in vision.DataLoaders.from_dsets(Items(abs), bs=4).explain_workers()
    winloaders.disable()
    assert [dict(vars(owner)) for owner in owners] == before


@pytest.mark.restarts
def test_one_batch_and_predict_start_no_workers(files, tmp_path):
    winloaders.shutdown()
    stock = stock_dls(files, tmp_path)
    for dls in stock, WinDataLoaders.from_dls(stock, strategy="spawn"):
        learn = vision.Learner(dls, small_model(dls.c), cbs=AutoWorkersCallback(strategy="spawn"))
        assert len(dls.one_batch()[0]) == 4 and learn.predict(files[0])[0] in dls.vocab
    assert not children()


@pytest.mark.parametrize("way", ["from_dls", "callback"])
def test_torch_loaders_are_converted_too(way, witness):
    data = Items(lambda index: witness((torch.tensor([index / 64]), torch.tensor([1.0]))))
    dls = vision.DataLoaders(*(torch.utils.data.DataLoader(data, 4) for _ in range(2)))
    options = {"strategy": "threads", "num_workers": 2}
    dls, callbacks = (
        (WinDataLoaders.from_dls(dls, **options), []) if way == "from_dls" else (dls, [AutoWorkersCallback(**options)])
    )
    learn = vision.Learner(dls, nn.Linear(1, 1), loss_func=nn.MSELoss(), cbs=callbacks)
    learn.fit(1)
    assert isinstance(learn.dls.train, WinTorchDL) == (way == "from_dls") and witness.confirm("threads")


@pytest.mark.slow
def test_an_export_opens_without_this_package(files, tmp_path):
    block = vision.DataBlock(
        (vision.ImageBlock, vision.CategoryBlock),
        dl_type=WinDL,
        get_y=winloaders.register(lambda file: file.parent.name),
        item_tfms=vision.Resize(16),
    )
    dls = WinImageDataLoaders.from_dblock(block, files, path=tmp_path, bs=4, strategy="threads")
    learn = vision.Learner(dls, small_model(dls.c), cbs=[AutoWorkersCallback(), LoaderStatsCallback()])
    learn.fit(1)
    next(iter(dls.train))
    learn.export("plain.pkl")
    learn.export("portable.pkl", pickle_module=winloaders.portable)
    code = f"""
import sys; sys.modules['winloaders'] = None
from fastai.vision.all import *
for name in 'plain.pkl', 'portable.pkl':
    learn = load_learner(name)
    dl = learn.dls.test_dl([Path({str(files[0])!r})], with_labels=True, num_workers=0)
    with learn.no_bar(): print(learn.get_preds(dl=dl)[0][0, 0].item())
"""
    printed = run_python("-c", code, cwd=tmp_path).stdout.split()
    assert list(map(float, printed)) == pytest.approx([learn.predict(files[0])[2][0].item()] * 2)
    assert type(learn.dls) is WinImageDataLoaders and type(copy.deepcopy(learn.dls)) is WinImageDataLoaders


def test_a_subclass_that_is_pickled_under_enable_has_nothing_of_ours():
    class Backwards(DataLoader):
        def __iter__(self):
            yield from reversed(list(super().__iter__()))

    class TorchBackwards(torch.utils.data.DataLoader):
        def __iter__(self):
            yield from reversed(list(super().__iter__()))

    winloaders.enable(torch_loaders=True, strategy="threads")
    try:
        loaders = [Backwards(range(4), 2), TorchBackwards(range(4), 2)]
        assert [values(loader) for loader in loaders] == [[2, 3, 0, 1]] * 2
        data = cloudpickle.dumps(loaders)
    finally:
        winloaders.disable()
    assert b"winloaders" not in data and [values(loader) for loader in pickle.loads(data)] == [[2, 3, 0, 1]] * 2


class Mine(WinDL):
    def create_item(self, index):
        return -super().create_item(index)


def test_a_users_subclass_of_windl_pickles_as_itself():
    dl = pickle.loads(pickle.dumps(Mine(range(40), bs=4, strategy="spawn", num_workers=2)))
    assert type(dl) is Mine and torch.cat(list(started(dl))).tolist() == list(range(0, -40, -1))
    assert dl.plan.strategy == "spawn"


def test_loader_stats_adds_two_columns_and_one_line_of_advice(capsys):
    def slow(index):
        time.sleep(0.005)
        return torch.ones(1), torch.ones(1)

    dls = vision.DataLoaders.from_dsets(Items(slow, 32), Items(slow, 8), bs=8, num_workers=0)
    learn = vision.Learner(dls, nn.Linear(1, 1), loss_func=nn.MSELoss(), metrics=vision.mae, cbs=LoaderStatsCallback())
    learn.fit(2)
    assert learn.recorder.metric_names[-4:] == ["mae", "items/s", "data_wait", "time"]
    assert all(0 < speed < 200 and 0 < wait < 1 for *_, speed, wait in learn.recorder.values)
    assert len(learn.validate()) == 2
    assert capsys.readouterr().out.count("Add AutoWorkersCallback()") == 1


@pytest.mark.slow
def test_benchmark_workers_leaves_everything_as_it_was(files, tmp_path, capsys):
    def slow_step(image: vision.PILImage):
        time.sleep(0.03)
        return image

    dls = WinDataLoaders.from_dls(stock_dls(files[::2], tmp_path, slow_step), strategy="serial")
    before = list(map(get_state, [*GLOBAL_GENERATORS, dls.train.rng]))
    table = dls.benchmark_workers(["threads"], [1, 2], seconds=0.3)
    assert list(zip(table.strategy, table.num_workers)) == [("serial", 0), ("threads", 1), ("threads", 2)]
    assert len(table.plot().patches) == 3 and table.transforms.index[0].endswith("slow_step")
    assert "Use strategy=" in capsys.readouterr().out
    assert list(map(get_state, [*GLOBAL_GENERATORS, dls.train.rng])) == before and dls.train.plan.strategy == "serial"


def test_the_callback_explains_and_times_its_workers(files, tmp_path, capsys):
    callback = AutoWorkersCallback(strategy="threads", num_workers=2)
    with pytest.raises(ValueError, match="to a Learner first"):
        callback.explain_workers()
    dls = stock_dls(files, tmp_path)
    vision.Learner(dls, small_model(dls.c), cbs=callback)
    assert "train: threads, 2 threads" in callback.explain_workers() and "valid:" in callback.explain_workers()
    assert list(callback.benchmark_workers(["threads"], [2], seconds=0.1).strategy) == ["serial", "threads"]


def test_the_stats_callback_is_quiet_in_lr_find(files, tmp_path, capsys):
    dls = stock_dls(files, tmp_path, lambda item: time.sleep(0.002) or item)
    learn = vision.Learner(dls, small_model(dls.c), cbs=LoaderStatsCallback())
    learn.lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    assert "wait" not in capsys.readouterr().out
    learn.fit(1)
    assert "data_wait" in capsys.readouterr().out


def test_an_export_with_the_callback_starts_no_stock_workers(files, tmp_path):
    dls = stock_dls(files, tmp_path)
    for loader in dls.loaders:
        loader.fake_l.num_workers = 2
    vision.Learner(dls, small_model(dls.c), cbs=AutoWorkersCallback()).export(file := tmp_path / "model.pkl")
    loaded = vision.load_learner(file).dls
    assert [dl.fake_l.num_workers for dl in (*loaded.loaders, loaded.test_dl(files), dls.train)] == [0, 0, 0, 2]
    assert b"winloaders" not in file.read_bytes()


@pytest.mark.parametrize(
    "wrong, meant", [("stratgy", "strategy"), ("num_worker", "num_workers"), ("Timeout", "timeout")]
)
def test_a_factory_refuses_a_near_miss_of_an_option(wrong, meant, files, tmp_path):
    with pytest.raises(TypeError, match=f"{wrong}.*Did you mean '{meant}'"):
        WinImageDataLoaders.from_path_func(tmp_path, files, vision.parent_label, **{wrong: 2})
    with pytest.raises(TypeError, match=f"Did you mean '{meant}'"):
        WinDataLoaders.from_dsets(range(8), **{wrong: 2})


def test_from_dsets_refuses_what_its_loaders_would_ignore():
    for wrong in "item_tfms", "val_bs", "colour":
        with pytest.raises(TypeError, match=f"Unknown option '{wrong}', which TfmdDL would ignore"):
            WinDataLoaders.from_dsets(range(8), range(4), **{wrong: 2})
    with pytest.raises(TypeError, match="Did you mean 'shuffle'"):
        WinDataLoaders.from_dsets(range(8), shufle=False)

    class Scaled(vision.TfmdDL):
        def __init__(self, dataset, **keywords):
            factor = keywords.pop("factor")
            super().__init__([factor * number for number in dataset], **keywords)

    known = {"bs": 2, "path": ".", "device": "cpu", "shuffle": False, "drop_last": False, "after_item": abs}
    assert WinDataLoaders.from_dsets([-1, 2], **known).one_batch().tolist() == [1, 2]
    assert WinDataLoaders.from_dsets([-1, 2], dl_type=Scaled, factor=3, **known).one_batch().tolist() == [3, 6]
    assert len(WinDataLoaders.from_dsets([1, 2], bs=1, dl_type=vision.PartialDL, partial_n=2).train) == 2
