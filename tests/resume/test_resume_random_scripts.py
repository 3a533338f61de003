"""Seeded random scripts, killed and edited. `WINLOADERS_TEST_DRAWS` sets how many."""

import os
import random
from dataclasses import dataclass, replace

import pytest
import torch
from fastai.basics import Callback, CrossEntropyLossFlat, Datasets, load_learner
from fastai.callback.all import CSVLogger, GradientAccumulation, MixUp, SaveModelCallback
from fits import Killer, make_learner, process, saved_files
from support import assert_same

pytestmark = [
    pytest.mark.fastai,
    pytest.mark.usefixtures("one_thread"),
    pytest.mark.filterwarnings("ignore:load_learner", "ignore:Saved file doesn't contain"),
    pytest.mark.parametrize("seed", range(int(os.environ.get("WINLOADERS_TEST_DRAWS", 8)))),
]


@dataclass(frozen=True)
class Experiment:
    mislabelled: int = -1
    gain: float = 1
    dropout: float = 0.2
    smoothing: float = 0.0

    def edited(self, draws):
        edits = {"mislabelled": draws.randrange(20), "gain": 1.05, "dropout": 0.25, "smoothing": 0.02}
        name = draws.choice(list(edits))
        return replace(self, **{name: edits[name]})

    def dls(self):
        columns = [
            [lambda n: torch.tensor([n / 20, n % 3]) * self.gain + torch.randn(2) / 10],
            [lambda n: (n + (n == self.mislabelled)) % 2],
        ]
        return Datasets(range(28), columns, splits=[range(20), range(20, 28)]).dataloaders(bs=4, num_workers=0)


class Thaw(Callback):
    def before_epoch(self):
        if self.epoch == 1:
            self.learn.unfreeze()


class Chill(Callback):
    def after_batch(self):
        if self.train_iter == 3:
            self.learn.freeze()


class ScheduleLoss(Callback):
    def after_epoch(self):
        self.loss_func.func.label_smoothing += 0.01


class SwapLoss(Callback):
    def after_epoch(self):
        self.learn.loss_func = CrossEntropyLossFlat(label_smoothing=self.loss_func.func.label_smoothing + 0.01)


CALLBACKS = [Thaw, Chill, ScheduleLoss, SwapLoss, MixUp, SaveModelCallback]
CALLBACKS += [lambda: GradientAccumulation(8), lambda: CSVLogger(append=True)]


def script(seed, experiment, folder, killer, every):
    """Several Learners and fits, with saves, exports and predictions between them."""
    draws, learners, results = random.Random(seed), [], []
    folder.mkdir(exist_ok=True)
    for step in range(draws.randint(2, 4)):
        if not learners or draws.random() < 0.4:
            options = {"dls": experiment.dls, "dropout": experiment.dropout, "seed": draws.randrange(2), "every": every}
            loss = CrossEntropyLossFlat(label_smoothing=experiment.smoothing)
            learners.append(make_learner(folder, None, loss_func=loss, **options))
        learn = draws.choice(learners)
        draws.choice([learn.freeze, learn.unfreeze, list])()
        callbacks = [killer.callback(), *(make() for make in draws.sample(CALLBACKS, draws.randint(0, 3)))]
        draws.choice([learn.fit, learn.fit_one_cycle])(draws.randint(1, 3), 0.1, cbs=callbacks)
        results.append(learn.get_preds(dl=[(torch.eye(2), torch.ones(2).long())])[0])
        if draws.random() < 0.5:
            learn.save(f"stage{draws.randrange(3)}")
        if draws.random() < 0.3:
            learn.export(f"export{step}.pkl")
        if draws.random() < 0.3:
            results.append(learn.get_preds()[0])
    exports = [dict(load_learner(file).model.state_dict()) for file in sorted(folder.glob("*.pkl"))]
    return results, saved_files(folder), exports


@pytest.mark.slow
def test_a_script_that_is_killed_leaves_the_unbroken_runs_files_and_predictions(seed, tmp_path):
    draws = random.Random(f"kills {seed}")
    with process():
        expected = script(seed, Experiment(), tmp_path / "whole", whole := Killer(), every=1000)
    for _ in range(draws.randint(1, 3)):
        with process():
            script(seed, Experiment(), tmp_path / "broken", Killer(draws.randrange(whole.events)), draws.randint(1, 3))
    with process():
        result = script(seed, Experiment(), tmp_path / "broken", Killer(), every=2)
    assert_same(result, expected)


@pytest.mark.slow
def test_a_script_that_is_edited_never_returns_the_old_model(seed, tmp_path):
    draws = random.Random(f"edits {seed}")
    edited = Experiment().edited(draws)
    with process():
        expected = script(seed, edited, tmp_path / "whole", whole := Killer(), every=1000)[0]
    at = draws.choice([None, draws.randrange(whole.events)])
    with process():
        script(seed, Experiment(), tmp_path / "edited", Killer(at), every=2)
    try:
        with process():
            result = script(seed, edited, tmp_path / "edited", Killer(), every=2)[0]
    except ValueError as error:
        assert at is not None and "is from another run" in str(error)
    else:
        assert_same(result, expected)
