"""`ResumeCallback` in what people's scripts do. The reference is the same script without it."""

import shutil
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.basics import (
    SGD,
    Adam,
    Callback,
    CategoryBlock,
    ColReader,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    IndexSplitter,
    LabelSmoothingCrossEntropy,
    TransformBlock,
    accuracy,
)
from fastai.callback.all import CSVLogger, GradientClip, MixUp, SaveModelCallback
from fits import Killer, make_learner, point, process, saved_files, weights
from support import Items, assert_same

pytestmark = [pytest.mark.fastai, pytest.mark.usefixtures("one_thread")]


def cross_validation(new):
    predictions = []
    for fold in range(3):
        rows = [*range(8 * fold, 28), *range(8 * fold)]
        sets = Items(lambda n, rows=rows: point(rows[8 + n]), 20), Items(lambda n, rows=rows: point(rows[n]), 8)
        learn = new(SaveModelCallback(), dls=partial(DataLoaders.from_dsets, *sets, bs=4, num_workers=0))
        learn.fit(2, 0.3)
        learn.load("model")
        predictions.append(learn.get_preds(dl=[(torch.ones(2, 2), torch.ones(2).long())])[0].tolist())
    return predictions


def best_of_each_stage(new):
    learn = new()
    for stage in range(3):
        learn.fit(2, 0.3, cbs=SaveModelCallback(fname="best"))
        shutil.copy(learn.path / "models/best.pth", learn.path / f"models/stage{stage}.pth")
        learn.load("best")
    return weights(learn)


def a_file_for_each_epoch(new):
    learn = new(SaveModelCallback(every_epoch=True))
    for _ in range(2):
        learn.fit(5, 0.1)
        learn.load("model_0")
    return weights(learn)


def stages_with_their_optimizer(new):
    learn = new(CSVLogger(append=True))
    for stage in range(3):
        learn.fit_one_cycle(2, 0.1)
        learn.save(f"stage{stage}", with_opt=True)
    return weights(learn)


def teacher_and_student(new):
    teacher, student = new(width=16), new(seed=1)
    teacher.fit(2, 0.1)
    student.fit(2, 0.1)
    teacher.fit(2, 0.01)
    return weights(teacher), weights(student)


def with_callback(**events):
    """A script of three fits, with a callback that has these methods."""

    def script(new):
        learn = new(type("Own", (Callback,), events)())
        results = []
        for _ in range(3):
            learn.fit(3, 0.1)
            results.append(weights(learn))
        return results

    return script


def at_second_epoch(change):
    return with_callback(before_epoch=lambda self: change(self.learn) if self.epoch == 1 else None)


def count_privately(self):
    self._steps = vars(self).get("_steps", 0) + 1
    self.opt.set_hyper("lr", 0.1 / self._steps**0.5)


def keep_history(self):
    if "latest" not in vars(self):
        self.latest, self.by_epoch, self.tally = deque(maxlen=3), defaultdict(list), Counter()
        self.ordered, self.unique, self.draws = OrderedDict(), set(), np.random.default_rng(0)
    loss = float(self.learn.loss.detach())
    self.latest.append(loss)
    self.by_epoch[self.epoch].append(loss)
    self.tally[self.iter] += 1
    self.unique.add(self.train_iter)
    self.ordered[self.iter] = loss
    self.ordered.move_to_end(self.iter, last=False)
    mix = np.mean(self.latest) + len(self.by_epoch) + self.tally[0] + len(self.unique) + self.draws.random()
    self.opt.set_hyper("lr", 0.3 / float(mix))


def keep_a_meter(self):
    self.meter.total += float(self.learn.loss.detach())
    self.opt.set_hyper("lr", 0.3 / (1 + self.meter.total))


def shift_the_data(learn):
    learn.dls.train.after_item = lambda item: (item[0] + 1, item[1])


SCRIPTS = {
    "cross-validation": cross_validation,
    "the best of each stage": best_of_each_stage,
    "a file for each epoch": a_file_for_each_epoch,
    "stages with their optimizer": stages_with_their_optimizer,
    "teacher and student": teacher_and_student,
    "dropout is scheduled": at_second_epoch(lambda learn: setattr(learn.model[0][2], "p", learn.model[0][2].p / 2)),
    "smoothing is scheduled": at_second_epoch(lambda learn: setattr(learn.loss_func.func, "label_smoothing", 0.3)),
    "a layer is frozen": at_second_epoch(lambda learn: learn.model[0].requires_grad_(False)),
    "the loss is replaced": at_second_epoch(lambda learn: setattr(learn, "loss_func", LabelSmoothingCrossEntropy())),
    "the optimizer is replaced": at_second_epoch(
        lambda learn: setattr(learn, "opt", SGD(learn.splitter(learn.model), 0.1))
    ),
    "a transform is replaced": at_second_epoch(shift_the_data),
    "a private count": with_callback(after_step=count_privately),
    "containers of every kind": with_callback(after_step=keep_history),
    "an object of its own": with_callback(
        after_create=lambda self: setattr(self, "meter", SimpleNamespace(total=0.0)), after_step=keep_a_meter
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_killed_script_ends_with_the_files_and_results_that_it_has_without_us(name, tmp_path):
    def run(folder, killer, **fixed):
        folder.mkdir(exist_ok=True)
        return SCRIPTS[name](partial(make_learner, folder, killer, **fixed)), saved_files(folder)

    expected = run(tmp_path / "stock", whole := Killer(), every=None)
    for at in whole.events // 3 - 4, whole.events - 5:
        with process():
            run(tmp_path / str(at), Killer(at))
        with process():
            result = run(tmp_path / str(at), again := Killer())
        assert_same(result, expected)
        assert len(again.seen) < len(whole.seen) or "replaced" in name or "each epoch" in name


def table_of(wrong=()):
    def dls():
        table = pd.DataFrame({"x": range(2000), "y": [(n + (n in wrong)) % 2 for n in range(2000)]})
        blocks = TransformBlock(lambda n: torch.tensor([n / 2000, n % 3]).float()), CategoryBlock
        block = DataBlock(blocks, get_x=ColReader("x"), get_y=ColReader("y"), splitter=IndexSplitter(range(8)))
        return block.dataloaders(table, bs=498, num_workers=0)

    return dls


def points_of(make):
    return partial(DataLoaders.from_dsets, Items(make, 20), Items(make, 8), bs=4, num_workers=0)


def with_batch_transform(gain):
    return partial(points_of(point), after_batch=lambda part: part * gain if part.is_floating_point() else part)


EDITS = {
    "one label in a large table": ({"dls": table_of()}, {"dls": table_of(wrong=[1233])}),
    "one label that a function gives": ({}, {"dls": points_of(lambda n: (point(n)[0], (n + (n == 13)) % 2))}),
    "an item transform": ({}, {"dls": points_of(lambda n: (point(n)[0] * 1.01, n % 2))}),
    "a batch transform": ({"dls": with_batch_transform(2)}, {"dls": with_batch_transform(3)}),
    "dropout": ({}, {"dropout": 0.45}),
    "the loss": ({}, {"loss_func": LabelSmoothingCrossEntropy()}),
    "the loss's own code": tuple(
        {"loss_func": lambda x, y, gain=gain: gain * torch.nn.functional.cross_entropy(x, y)} for gain in (1, 2)
    ),
    "class weights": ({}, {"loss_func": CrossEntropyLossFlat(weight=torch.tensor([1.0, 3.0]))}),
    "the momentum": ({}, {"opt_func": partial(Adam, mom=0.5)}),
    "the seed": ({}, {"seed": 1}),
    "a metric": ({}, {"metrics": accuracy}),
    "mixup": ({}, {"cbs": [MixUp]}),
    "clipping": ({"cbs": [partial(GradientClip, 1.0)]}, {"cbs": [partial(GradientClip, 0.01)]}),
}


def edited(folder, killer, cbs=(), **options):
    learn = make_learner(folder, killer, *(make() for make in cbs), **options)
    learn.fit(2, 0.1)
    return weights(learn), list(map(list, learn.recorder.values))


@pytest.mark.slow
@pytest.mark.parametrize("name", EDITS)
def test_an_edited_script_whose_fits_had_finished_trains_afresh(name, tmp_path, capsys):
    before, after = EDITS[name]
    with process():
        edited(tmp_path, None, **before)
    with process():
        assert_same(edited(tmp_path, None, **after), edited(tmp_path, None, every=None, **after))
    assert capsys.readouterr().out.count("resume.ckpt") == 1


@pytest.mark.slow
@pytest.mark.parametrize("seeded", [True, False])
@pytest.mark.parametrize("name", [name for name in EDITS if name not in ("a metric", "the seed")])
def test_an_edited_script_whose_fit_was_broken_is_refused_and_the_checkpoint_stays(name, seeded, tmp_path):
    before, after = ({**options, "seed": 0 if seeded else None} for options in EDITS[name])
    with process():
        edited(tmp_path, Killer(at=10), **before)
    stored = (tmp_path / "models/resume.ckpt").read_bytes()
    with process(), pytest.raises(ValueError, match="another fname") as raised:
        edited(tmp_path, None, **after)
    assert (tmp_path / "models/resume.ckpt").read_bytes() == stored and "delete" not in str(raised.value).lower()
    with process():
        edited(tmp_path, again := Killer(), **before)
    assert 0 < len(again.seen) <= 6
