"""`ResumeCallback`: a script that is stopped and run again ends as the unbroken one does."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from fastai.basics import (
    Callback,
    CrossEntropyLossFlat,
    DataLoaders,
    Datasets,
    Learner,
    OptimWrapper,
    accuracy,
    load_learner,
    params,
    partial,
    ranger,
    set_seed,
)
from fastai.callback.all import CSVLogger, EarlyStoppingCallback, GradientAccumulation, MixUp, SaveModelCallback
from fastai.text.all import AWD_LSTM, LMDataLoader, ModelResetter, awd_lstm_lm_config, get_language_model, rnn_cbs
from fits import Killed, Killer, point, process
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import ROOT, Items, assert_same, run_python
from torch import nn

from winloaders import AutoWorkersCallback, ResumeCallback, WinDataLoaders

pytestmark = pytest.mark.fastai


def make_learner(folder, *callbacks, loaders="stock", count=20, width=8, every=2, **options):
    set_seed(0)
    callbacks = tuple(each.callback() if isinstance(each, Killer) else each for each in callbacks)
    sets = Items(point, count), Items(point, 8)
    if loaders == "torch":
        dls = DataLoaders(*(torch.utils.data.DataLoader(data, 4, shuffle=True) for data in sets), device="cpu")
    else:
        dls = DataLoaders.from_dsets(*sets, bs=4, num_workers=0)
    if loaders == "ours":
        dls = WinDataLoaders.from_dls(dls, strategy="threads", num_workers=2)
    callbacks += (AutoWorkersCallback(strategy="threads"),) if loaders == "callback" else ()
    model = nn.Sequential(nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Dropout()), nn.Linear(width, 2))
    callbacks += (ResumeCallback(every_batches=every),)
    options = {"metrics": accuracy, "splitter": lambda model: list(map(params, model)), **options}
    return Learner(dls, model, CrossEntropyLossFlat(), path=folder, cbs=list(callbacks), **options)


def fine_tune(folder, killer, loaders):
    learn = make_learner(folder, killer, CSVLogger(), loaders=loaders)
    learn.fine_tune(2, 0.1)
    return learn


def several_fits(folder, killer, loaders):
    learn = make_learner(folder, killer, GradientAccumulation(12), loaders=loaders, opt_func=ranger, every=1)
    learn.fit(1, 0.1)
    learn.get_preds(dl=learn.dls.valid), learn.validate()
    learn.fit_one_cycle(2, learn.lr_find(num_it=12, show_plot=False, suggest_funcs=steepest)[0], cbs=MixUp())
    learn.freeze()
    learn.fit_flat_cos(1)
    return learn


def steepest(rates, losses, count):
    return float(losses.mean()) / 100, None


def tracked(folder, killer, loaders):
    trackers = SaveModelCallback(reset_on_fit=False), EarlyStoppingCallback(min_delta=10, patience=2)
    learn = make_learner(
        folder, killer, *trackers, loaders=loaders, opt_func=partial(OptimWrapper, opt=torch.optim.Adam)
    )
    learn.recorder.train_metrics = True
    learn.fit(5, 0.1)
    learn.fit(2, 3.0)
    return learn


def language_model(folder, killer, loaders):
    set_seed(0)
    texts = [torch.randint(10, (5 + n % 7,)) for n in range(12)]
    dls = DataLoaders(*(LMDataLoader(texts, bs=2, seq_len=9, shuffle=train, num_workers=0) for train in (True, False)))
    model = get_language_model(AWD_LSTM, 10, {**awd_lstm_lm_config, "emb_sz": 8, "n_hid": 8, "n_layers": 2})
    callbacks = [killer.callback(), *rnn_cbs(2, 1), ResumeCallback(every_batches=2)]
    assert any(isinstance(callback, ModelResetter) for callback in callbacks)
    learn = Learner(dls, model, CrossEntropyLossFlat(), path=folder, cbs=callbacks)
    learn.fit_one_cycle(2, 0.1)
    return learn


def outcome(learn):
    recorder = learn.recorder
    table = [[float(value) for value in row] for row in recorder.values]
    log = Path(learn.path, "history.csv")
    rows = [line.rpartition(",")[0] for line in log.read_text().splitlines()] if log.exists() else []
    return dict(learn.model.state_dict()), table, list(map(float, recorder.losses)), rows, torch.rand(1)


@pytest.mark.slow
@pytest.mark.parametrize("script", [fine_tune, several_fits, tracked, language_model])
@settings(max_examples=4, phases=[Phase.generate])
@given(
    kills=st.lists(st.integers(1, 24), min_size=1, max_size=4),
    loaders=st.sampled_from(["stock", "ours", "callback", "torch"]),
)
def test_a_script_that_is_killed_anywhere_ends_as_the_unbroken_one(script, kills, loaders, one_thread):
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:
        expected = outcome(script(whole, Killer(), loaders))
        for at in kills:
            with process():
                script(broken, Killer(at), loaders)
        for killer in Killer(), Killer():  # the first is killed after its last fit
            with process():
                again = outcome(script(broken, killer, loaders))
            assert_same(again, expected)
        assert killer.seen == []


@pytest.mark.slow
def test_it_says_where_it_resumes_and_what_it_skips_and_repeats_no_batch(tmp_path, capsys):
    with process():
        fine_tune(tmp_path, first := Killer(at=21), "stock")
    assert first.seen[-1] == (2, 1, 3) and sorted(os.listdir(tmp_path / "models")) == [
        "resume.ckpt",
        "resume.ckpt.fits",
    ]
    capsys.readouterr()
    learn = fine_tune(tmp_path, second := Killer(), "stock")
    said = [line for line in capsys.readouterr().out.splitlines() if "resume.ckpt" in line]
    assert len(said) == 2 and "Fit 1 was finished" in said[0]
    assert "Resuming fit 2 at epoch 1, after batch 3 of 5" in said[1] and second.seen == [(2, 1, 3), (2, 1, 4)]
    learn.fit(1)
    assert len(second.seen) == 7 and torch.load(tmp_path / "models/resume.ckpt", weights_only=True)["format"] == 2


def test_a_skipped_fit_leaves_a_finished_model_not_a_broken_fits(tmp_path):
    with process():
        learn = make_learner(tmp_path, Killer(at=14))
        learn.fit(1)
        finished = learn.model[1].weight.clone()
        learn.fit(2)
    (learn := make_learner(tmp_path, killer := Killer())).fit(1)
    assert torch.equal(learn.model[1].weight, finished) and killer.seen == []


@pytest.mark.parametrize("same_process", [False, True])
@pytest.mark.parametrize(
    "options, fit, said",
    [
        ({"width": 9}, {}, r"shape of the model's 0.0.weight was \[8, 2\], and is now \[9, 2\]"),
        ({"count": 24}, {}, "train data's dataset length was 20, and is now 24"),
        ({"opt_func": ranger}, {}, "the optimizer was"),
        ({}, {"n_epoch": 3}, "number of epochs was 2, and is now 3"),
        ({}, {"lr_max": 0.5}, "schedule's lr at 0 %"),
        ({}, {"wd": 0.5}, "schedule's wd"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(options, fit, said, same_process, tmp_path):
    with pytest.raises(Killed) if same_process else process():
        make_learner(tmp_path, Killer(at=5)).fit_one_cycle(2)
    before = (tmp_path / "models/resume.ckpt").read_bytes()
    for _ in range(2):
        with pytest.raises(ValueError, match=said):
            make_learner(tmp_path, **options).fit_one_cycle(**{"n_epoch": 2, **fit})
    assert (tmp_path / "models/resume.ckpt").read_bytes() == before


@pytest.mark.parametrize("listed", [True, False])
def test_other_items_of_the_same_number_are_refused(listed, tmp_path):
    def fit(first, at):
        learn = make_learner(tmp_path, Killer(at))
        data = Items(lambda index: point(index + first), 20)
        if listed:
            data = Datasets(list(range(first, first + 20)), [[lambda n: point(n)[0]], [lambda n: n % 2]])
        learn.dls = DataLoaders.from_dsets(data, data, bs=4, num_workers=0)
        with process():
            learn.fit(2)

    fit(0, at=4), fit(0, at=4)
    with pytest.raises(ValueError, match="train data's (items|labels) came out differently.*give it a seed"):
        fit(1, at=None)


def test_a_damaged_or_later_checkpoint_is_refused(tmp_path):
    (file := tmp_path / "models/resume.ckpt").parent.mkdir()
    file.write_text("not one")
    with pytest.raises(ValueError, match="can't be read as a checkpoint"):
        make_learner(tmp_path).fit(1)
    torch.save({"format": 3}, file)
    with pytest.raises(ValueError, match="Upgrade winloaders"):
        make_learner(tmp_path).fit(1)
    for wrong in {"every_minutes": 0}, {"every_batches": 1.5}, {"every_minutes": "5"}:
        pytest.raises(ValueError, ResumeCallback, **wrong)


def test_a_save_that_fails_leaves_the_last_good_checkpoint_and_the_fit_goes_on(tmp_path):
    learn = make_learner(tmp_path, every=100)
    learn.fit(1)
    before = (tmp_path / "models/resume.ckpt").read_bytes()
    with mock.patch("os.fsync", side_effect=OSError("No space left")), pytest.warns(RuntimeWarning, match="No space"):
        learn.fit(2)
    assert (tmp_path / "models/resume.ckpt").read_bytes() == before and not list(tmp_path.rglob("*.part"))
    learn.fit(3)
    with process():
        again = make_learner(tmp_path, killer := Killer())
        again.fit(1), again.fit(2), again.fit(3)
    assert {epochs for epochs, *_ in killer.seen} == {2} and torch.equal(again.model[1].weight, learn.model[1].weight)


def test_a_callback_for_each_fit_and_saving_by_time(tmp_path):
    def script(killer):
        learn = make_learner(tmp_path, killer).remove_cb(ResumeCallback)
        for _ in range(2):
            learn.fit(1, cbs=ResumeCallback("mine", every_minutes=1e-9))

    with process():
        script(Killer(at=13))
    with process(ends_cleanly=True):
        script(killer := Killer())
    assert killer.seen == [(1, 0, 3), (1, 0, 4)] and os.listdir(tmp_path / "models") == ["mine.ckpt"]


def test_the_scaler_is_kept(tmp_path):
    class Scaling(Callback):
        def before_fit(self):
            self.learn.scaler = torch.amp.GradScaler("cpu", growth_interval=3)

        def before_backward(self):
            self.learn.loss_grad = self.scaler.scale(self.loss_grad)

        def before_step(self):
            self.scaler.unscale_(self.opt)
            self.scaler.update()

    def script(folder, at):
        learn = make_learner(folder, Scaling(), Killer(at))
        learn.fit(2)
        return learn.scaler.state_dict()

    pytest.raises(Killed, script, tmp_path, 14)
    assert script(tmp_path, None) == script(tmp_path / "whole", None) != torch.amp.GradScaler("cpu").state_dict()


def test_an_export_has_no_trace_of_it(tmp_path):
    class Ship(Callback):
        def after_epoch(self):
            self.learn.export("in the fit.pkl")

    columns = [[lambda n: torch.ones(2) * n], [lambda n: n % 2]]
    dls = Datasets(range(8), columns, splits=[range(4), range(4, 8)]).dataloaders(bs=2, num_workers=0)
    learn = Learner(dls, nn.Linear(2, 2), CrossEntropyLossFlat(), path=tmp_path, cbs=ResumeCallback())
    learn.fit(1, cbs=Ship())
    learn.export()
    assert b"winloaders" not in (tmp_path / "export.pkl").read_bytes()
    assert b"winloaders" not in (tmp_path / "in the fit.pkl").read_bytes()
    with pytest.warns(UserWarning, match="insecure"):
        assert load_learner(tmp_path / "export.pkl").model


@pytest.mark.slow
def test_real_kills(photos):
    result = run_python(ROOT / "benchmarks/kills.py", photos, "--models", "photos", "--kills", 1, "--items", 48)
    assert "photos: the same weights and table after 1 kills" in result.stdout
