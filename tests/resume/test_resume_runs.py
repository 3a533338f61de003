"""A run of fits: how it ends, a cell that is run again, and a checkpoint that has come to harm."""

import io
import itertools
import os
import shutil
import subprocess
import sys
import time
from contextlib import redirect_stdout, suppress
from unittest import mock

import numpy as np
import pytest
import torch
from fastai.basics import Callback, DataLoaders, Learner, MSELossFlat, ranger
from fastai.callback.all import CSVLogger
from fits import Killed, Killer, make_learner, point, process, weights
from support import Items, assert_same, run_python
from torch import nn

from winloaders import ResumeCallback, WinDataLoaders
from winloaders.resume import trial
from winloaders.resume.training_state import restore_training, training_state

pytestmark = [pytest.mark.fastai, pytest.mark.usefixtures("one_thread")]

SCRIPT = """
import os, sys
from fastai.basics import *
from winloaders import ResumeCallback
class Tell(Callback):
    def after_train(self): print("trained", file=sys.stderr)
points = [(torch.ones(1) * n, torch.ones(1)) for n in range(8)]
learn = Learner(DataLoaders.from_dsets(points, points, bs=4, num_workers=0), nn.Linear(1, 1), MSELossFlat())
for _ in range(2): learn.fit(1, cbs=[Tell(), ResumeCallback()])
torch.save(learn.model.state_dict(), "end.pt")
exec(sys.argv[1])
"""


@pytest.mark.program
def test_only_a_clean_exit_ends_the_run_and_that_leaves_the_last_weights(tmp_path):
    def fits_trained(ending):
        return run_python("-c", SCRIPT, ending, cwd=tmp_path, check=False).stderr.count("trained")

    assert [fits_trained("os._exit(9)"), fits_trained("1 / 0"), fits_trained("pass")] == [2, 0, 0]
    assert os.listdir(tmp_path / "models") == ["resume.ckpt"]
    assert_same(torch.load(tmp_path / "models/resume.ckpt")["weights"], dict(torch.load(tmp_path / "end.pt")))
    assert fits_trained("pass") == 2


def two_fits(folder, killer=None, *callbacks, **options):
    learn = make_learner(folder, killer, *callbacks, **options)
    learn.fit(1, 0.1)
    first = weights(learn)
    learn.fit(2, 0.1)
    return first, weights(learn)


@pytest.mark.slow
def test_a_process_that_didnt_come_to_the_broken_fit_leaves_it(tmp_path):
    with process():
        two_fits(tmp_path, Killer(at=19))
    with process(ends_cleanly=True):
        make_learner(tmp_path).fit(1, 0.1)
    with process():
        two_fits(tmp_path, killer := Killer())
    assert len(killer.seen) == 4


def test_a_fit_resumes_in_training_mode_whatever_came_before_it(tmp_path):
    with process():
        two_fits(tmp_path, Killer(at=4))
    with process():
        (learn := make_learner(tmp_path, killer := Killer())).model.eval()
        learn.fit(1, 0.1)
    assert_same(weights(learn), two_fits(tmp_path, every=None)[0])
    assert len(killer.seen) == 3


def test_a_script_without_a_seed_resumes(tmp_path):
    with process():
        (learn := make_learner(tmp_path, Killer(at=19), seed=None, width=200)).fit(1, 0.1)
        first = weights(learn)
        learn.fit(2, 0.1)
    with process():
        assert_same(two_fits(tmp_path, killer := Killer(), seed=None, width=200)[0], first)
    assert len(killer.seen) == 4


def test_a_script_without_a_seed_that_loads_other_weights_trains_afresh(tmp_path):
    pretrained = make_learner(tmp_path, width=200).model.state_dict()
    for gain, batches in (1, 5), (1, 0), (1.01, 5):
        with process():
            learn = make_learner(tmp_path, killer := Killer(), seed=None, width=200)
            learn.model[0][0].weight.data = pretrained["0.0.weight"] * gain
            learn.fit(1)
        assert len(killer.seen) == batches


@pytest.mark.slow
def test_items_that_cant_be_compared_are_trained_on_again(tmp_path):
    def dls():
        data = Items(lambda index: (torch.tensor(np.random.default_rng().random(2)).float(), 0), 20)
        return DataLoaders.from_dsets(data, data, bs=4, num_workers=0)

    for at, batches in (4, 4), (None, 3), (None, 5):  # a broken fit still goes on
        with process():
            make_learner(tmp_path, killer := Killer(at), dls=dls).fit(1)
        assert len(killer.seen) == batches


@pytest.fixture
def fixed_entropy(monkeypatch):
    """A count stands in for the OS's random bytes. No trial can seed it, and yet a test is the same in every run."""
    entropy, stock = itertools.count(), np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None: stock(next(entropy) if seed is None else seed))


def with_unseeded_flips(chance, scale=1.0):
    def plain(index):
        return torch.tensor([index / 20, 1.0]) * scale, index % 2

    def flipped(index):
        x, y = plain(index)
        return x.flip(0) if np.random.default_rng().random() < chance else x, y

    return lambda: DataLoaders.from_dsets(Items(flipped, 20), Items(plain, 8), bs=4, num_workers=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, None])
def test_an_unseeded_flip_isnt_taken_for_an_edit(seed, tmp_path, fixed_entropy):
    dls = with_unseeded_flips(0.2)
    for run in range(8):
        for at, batches in (4, 4), (None, 3):
            with process():
                make_learner(tmp_path / str(run), killer := Killer(at), dls=dls, seed=seed, width=200).fit(1)
            assert len(killer.seen) == batches


@pytest.mark.slow
def test_an_edit_is_seen_beside_an_unseeded_flip(tmp_path, fixed_entropy):
    with process():
        make_learner(tmp_path, Killer(at=4), dls=with_unseeded_flips(0.2)).fit(1)
    with process(), pytest.raises(ValueError, match="the valid data's items came out differently"):
        make_learner(tmp_path, dls=with_unseeded_flips(0.2, scale=2.0)).fit(1)
    with process(), pytest.raises(ValueError, match="the model's output for the valid data came out differently"):
        learn = make_learner(tmp_path, dls=with_unseeded_flips(0.2))
        learn.model.register_forward_hook(lambda model, inputs, output: output * 2)
        learn.fit(1)


def test_a_run_that_a_broken_item_ended_goes_on_when_that_is_mended(tmp_path):
    def dls(broken):
        data = Items(lambda index: point(index) if index != broken else {}[index], 20)
        return lambda: DataLoaders.from_dsets(data, Items(point, 8), bs=4, shuffle=False, num_workers=0)

    with process(), pytest.raises(KeyError):
        make_learner(tmp_path, dls=dls(broken=17)).fit(1)
    with process():
        make_learner(tmp_path, killer := Killer(), dls=dls(broken=None)).fit(1)
    assert len(killer.seen) == 1


def test_a_trial_leaves_no_trace(tmp_path):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.calls, self.log = nn.Embedding(2, 2, max_norm=0.1), 0, []

        def forward(self, x):
            self.calls += 1
            self.log.append(1)
            return (x + self.table(torch.tensor(self.calls % 2))).sum(1) * len(self.log)

    class InPlace:
        def __init__(self):
            self.rows = np.ones((20, 2), np.float32)

        def __len__(self):
            return 20

        def __getitem__(self, index):
            self.rows[index] /= 2
            return torch.tensor(self.rows[index]), torch.zeros(())

    def fit(callbacks):
        torch.manual_seed(0)
        dls = DataLoaders(*(torch.utils.data.DataLoader(InPlace(), 4) for _ in "ab"), device="cpu")
        learn = Learner(dls, Stateful(), MSELossFlat(), path=tmp_path, cbs=callbacks)
        learn.fit(2)
        return weights(learn), learn.model.calls, dls.train.dataset.rows.tolist(), torch.rand(1)

    assert_same(fit([ResumeCallback(every_batches=1)]), fit([]))


@pytest.mark.slow
def test_a_trial_takes_turns_with_threads_that_share_a_reader(tmp_path):
    class Reader:
        def __init__(self):
            self.file = io.BytesIO(bytes(range(40)))

        def __reduce__(self):
            raise TypeError("It holds a native object.")

        def read(self, index):
            self.file.seek(index)
            time.sleep(0.002)
            value = self.file.read(1)[0]
            return torch.tensor([value / 40, 1.0]), value % 2

    class Data(Items):
        def __getitem__(self, index):
            return self.make.read(index)

    def fit(folder, **options):
        def dls():
            return WinDataLoaders.from_dsets(Data(Reader(), 40), Items(point, 8), bs=4, **options)

        (learn := make_learner(folder, dls=dls, every=1)).fit(2)
        assert learn.dls.train.plan.strategy == options["strategy"]
        return weights(learn)

    assert_same(fit(tmp_path, strategy="threads", num_workers=2), fit(tmp_path / "serial", strategy="serial"))


def test_what_a_callback_opens_for_each_epoch_stays_open_also_with_a_subclass_of_ours(tmp_path):
    class Note(Callback):
        def before_fit(self):
            self.stream = None

        def before_epoch(self):
            self.stream = io.StringIO()

        def after_batch(self):
            self.stream.write(".")

    class Mine(ResumeCallback):
        pass

    for at, first in (4, (1, 0, 0)), (4, (1, 0, 2)), (None, (1, 0, 4)):
        with process():
            make_learner(tmp_path, killer := Killer(at), Note(), Mine(every_batches=2), every=None).fit(1)
        assert killer.seen[0] == first


class Smooth(Callback):
    def before_epoch(self):
        self.loss_func.func.label_smoothing += 0.05


@pytest.mark.slow
@pytest.mark.parametrize("at", [3, 7, 12, 22])
@pytest.mark.parametrize("new_learner", [False, True])
def test_a_cell_that_is_stopped_and_run_again_ends_as_the_unbroken_one(new_learner, at, tmp_path):
    (whole := make_learner(tmp_path / "whole", None, Smooth())).fine_tune(2, 0.1)
    learn = make_learner(tmp_path, killer := Killer(at), Smooth())
    pytest.raises(Killed, learn.fine_tune, 2, 0.1)
    learn = make_learner(tmp_path, killer, Smooth()) if new_learner else learn
    learn.fine_tune(2, 0.1)
    assert_same(weights(learn), weights(whole))
    assert len(killer.seen) <= 15 + 2 and not vars(learn).keys() & {"_with_events", "save"}


@pytest.mark.parametrize("change", ["epochs", "weights", "loss"])
def test_another_fit_after_a_stop_trains_on_as_it_would_without_us(change, tmp_path):
    def session(folder, every):
        learn = make_learner(folder, Killer(at=12), every=every)
        pytest.raises(Killed, learn.fit, 2)
        if change == "weights":
            learn.model[1].weight.data.zero_()
        learn.loss_func.func.label_smoothing = 0.3 if change == "loss" else 0.0
        learn.fit(3 if change == "epochs" else 2)
        return weights(learn)

    assert_same(session(tmp_path, every=2), session(tmp_path / "stock", every=None))


@pytest.mark.slow
@pytest.mark.parametrize("new_learner", [False, True])
def test_a_cell_that_was_refused_goes_on_when_its_edit_is_undone(new_learner, tmp_path):
    (whole := make_learner(tmp_path / "whole")).fine_tune(2, 0.1)
    with process():
        make_learner(tmp_path, Killer(at=19)).fine_tune(2, 0.1)
    with process():
        learn = make_learner(tmp_path, killer := Killer())
        for edited in learn.fine_tune, learn.fit:
            with pytest.raises(ValueError, match="in fit 2, the schedule's number of epochs was 2, and is now 3"):
                edited(3, 0.1)
        learn = make_learner(tmp_path, killer) if new_learner else learn
        learn.fine_tune(2, 0.1)
    assert_same(weights(learn), weights(whole))
    assert len(killer.seen) == 4


@pytest.mark.slow
def test_a_sweep_goes_on_past_a_trial_that_raises(tmp_path):
    class Prune(Callback):
        def after_validate(self):
            if self.opt.hypers[0]["lr"] == 0.2:
                raise RuntimeError("out of memory")

    def sweep(folder, killer, **options):
        results = []
        for rate in 0.1, 0.2, 0.3, 0.4:
            with suppress(RuntimeError):
                (learn := make_learner(folder, killer, Prune(), **options)).fit(1, rate)
                results.append(weights(learn))
        return results

    with process():
        sweep(tmp_path, Killer(at=30))
    with process():
        results = sweep(tmp_path, killer := Killer())
    assert_same(results, sweep(tmp_path, None, every=None))
    assert len(killer.seen) < 10


@pytest.mark.slow
def test_learners_that_cant_be_told_apart_train(tmp_path):
    def ensemble(killer):
        for _ in range(3):
            (learn := make_learner(tmp_path, killer, seed=None)).fit(1)
            yield learn.model[1].weight.tolist()

    pytest.raises(Killed, list, ensemble(Killer(at=14)))
    members = list(ensemble(killer := Killer()))
    assert len(killer.seen) == 15 and len(set(map(str, members))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["damaged", "missing"])
def test_a_finished_fit_whose_part_is_lost_is_trained_again_and_the_next_goes_on(harm, tmp_path, capsys):
    with process():
        two_fits(tmp_path, Killer(at=19))
    [part] = (tmp_path / "models/resume.ckpt.fits").iterdir()
    contents = bytearray(part.read_bytes())
    contents[len(contents) // 3] ^= 1
    part.write_bytes(contents) if harm == "damaged" else shutil.rmtree(part.parent)
    with process():
        assert_same(two_fits(tmp_path, killer := Killer()), two_fits(tmp_path, every=None))
    assert len(killer.seen) == 5 + 4 and harm in capsys.readouterr().out


def test_a_damaged_save_is_refused_and_kept(tmp_path):
    with process():
        (learn := make_learner(tmp_path, Killer(at=8), every=5)).fit(2)
    file, weight = tmp_path / "models/resume.ckpt", learn.model[1].weight.detach().numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(weight, bytes(len(weight))))
    with process(), pytest.raises(ValueError, match="damaged") as raised:
        make_learner(tmp_path).fit(2)
    assert file.exists() and "delete" not in str(raised.value).lower()


@pytest.mark.parametrize("ends_cleanly", [False, True])
def test_weights_that_arent_finite_dont_replace_good_ones(ends_cleanly, tmp_path):
    class Diverge(Callback):
        def after_step(self):
            if self.train_iter == 4:
                self.model[1].weight.data[0, 0] = float("nan")

    with process(ends_cleanly), pytest.warns(RuntimeWarning, match="aren't finite") as said:
        make_learner(tmp_path, None, Diverge()).fit(2)
    assert sum("finite" in str(warning.message) for warning in said) == 1
    if ends_cleanly:
        assert torch.load(tmp_path / "models/resume.ckpt")["weights"]["1.weight"].isfinite().all()
    with process():
        (learn := make_learner(tmp_path, killer := Killer())).fit(2)
    assert len(killer.seen) == (10 if ends_cleanly else 6) and learn.model[1].weight.isfinite().all()


def test_what_a_checkpoint_cant_hold_is_named_and_the_fit_starts_again(tmp_path):
    class Collect(Callback):
        def before_fit(self):
            self.objects = []

        def after_step(self):
            self.objects.append(object())

    for killer in Killer(at=4), Killer():
        with process(), pytest.warns(RuntimeWarning, match="Collect.objects holds objects"):
            (learn := make_learner(tmp_path, killer, Collect())).fit(1)
    assert len(killer.seen) == len(learn.collect.objects) == 5


@pytest.mark.slow
def test_a_checkpoint_grows_only_with_the_count_of_fits_and_each_is_written_once(tmp_path):
    def sizes(folder, epochs):
        learn, parts = make_learner(folder, width=4000, every=5), {}
        for _ in range(3):
            learn.fit(epochs)
            now = {file: file.stat().st_mtime_ns for file in folder.glob("models/*.fits/*")}
            assert parts.items() < now.items()
            parts = now
            yield sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

    short, long = list(sizes(tmp_path / "short", 1)), list(sizes(tmp_path / "long", 5))
    assert long == pytest.approx(short, rel=0.02) and short == pytest.approx(
        [short[0] * n for n in (1, 2, 3)], rel=0.05
    )


@pytest.mark.slow
def test_a_checkpoint_from_another_machine_resumes_unless_the_script_has_changed(tmp_path):
    with process(), mock.patch.object(trial, "_machine", return_value="a GPU"):
        two_fits(tmp_path, Killer(at=19))
    with process(), pytest.raises(ValueError, match="p of the model's layer 0.2 was 0.5"):
        two_fits(tmp_path, dropout=0.1)
    with process():
        assert_same(two_fits(tmp_path, killer := Killer()), two_fits(tmp_path, every=None))
    assert len(killer.seen) == 4


def test_the_optimizers_state_goes_to_the_models_device(tmp_path):
    (learn := make_learner(tmp_path, every=None, opt_func=ranger)).fit(1)
    other = make_learner(tmp_path, opt_func=ranger)
    other.model.to("meta")
    other.create_opt()
    with pytest.warns(UserWarning, match="meta"):
        restore_training(other, training_state(learn))
    tensors = [state["grad_avg"] for state in other.opt.state.values()] + list(other.opt.slow_weights.concat())
    assert len(tensors) == 12 and all(tensor.is_meta for tensor in tensors)


@pytest.mark.cuda
def test_a_fit_moves_between_a_gpu_and_the_cpu(tmp_path):
    def on(device):
        return lambda: DataLoaders.from_dsets(Items(point, 20), Items(point, 8), bs=4, num_workers=0, device=device)

    for device, first in ("cuda", 0), ("cuda", 2), ("cpu", 4), ("cuda", 6):
        with process():
            make_learner(tmp_path, killer := Killer(at=7 if first == 4 else 4), dls=on(device)).fit(2)
        assert killer.seen[0] == (2, *divmod(first, 5))


@pytest.mark.core
def test_a_scanners_refusal_and_a_name_outside_the_code_page_cost_nothing(tmp_path):
    replace, refusals = os.replace, [PermissionError(13, "Access is denied")] * 2

    def scanned(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    with process(), mock.patch("os.replace", scanned):
        two_fits(tmp_path / "Łukasz", Killer(at=19), every=6)
    with process(), redirect_stdout(log := io.TextIOWrapper(io.BytesIO(), "cp1252")):
        learn = make_learner(tmp_path / "Łukasz", killer := Killer())
        with learn.no_bar():
            learn.fit(1, 0.1)
            learn.fit(2, 0.1)
    log.flush()
    assert len(killer.seen) == 4 and rb"\u0141ukasz" in log.buffer.getvalue()


@pytest.mark.slow
@pytest.mark.core
def test_another_runs_rows_stay_in_a_shared_log(tmp_path):
    def epochs_logged():
        return "".join(line[0] for line in (tmp_path / "history.csv").read_text().splitlines())

    with process():
        make_learner(tmp_path, Killer(at=8), CSVLogger(append=True), every=1).fit(2)
    with process():
        make_learner(tmp_path, Killer(at=5), CSVLogger(append=True), every=1).fit(2)
    assert epochs_logged() == "e0"
    make_learner(tmp_path, None, CSVLogger(append=True), every=None).fit(3)
    with process():
        make_learner(tmp_path, None, CSVLogger(append=True)).fit(2)
    assert epochs_logged() == "e0" + "e012" + "e1"
    make_learner(tmp_path, None, CSVLogger(), every=None, seed=1).fit(3)
    with process():
        make_learner(tmp_path, None, CSVLogger(append=True)).fit(2)
    assert epochs_logged() == "e012" + "e01"


def test_a_fit_that_another_process_is_making_isnt_taken_over(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as other:
        with process(), mock.patch("os.getpid", return_value=other.pid):
            make_learner(tmp_path, Killer(at=4)).fit(1)
        with process(), pytest.raises(ValueError, match=f"process {other.pid}, which is still running"):
            make_learner(tmp_path).fit(1)
        other.communicate(b"\n", timeout=60)
    with process():
        make_learner(tmp_path, killer := Killer()).fit(1)
    assert len(killer.seen) == 3
