"""Kill a training script at random moments, run it again each time, and compare its end with an unbroken run's."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

EVERY = 3  # batches between two checkpoints


def photo_learner(photos: Path, count: int, **options):
    from fastai.vision.all import Resize, aug_transforms, get_image_files, parent_label, resnet18, vision_learner

    from winloaders import WinImageDataLoaders

    files = sorted(get_image_files(photos))
    files = files[:: len(files) // count][:count]
    transforms = {"item_tfms": Resize(64), "batch_tfms": aug_transforms()}
    dls = WinImageDataLoaders.from_path_func(photos, files, parent_label, seed=0, bs=8, **transforms)
    return vision_learner(dls, resnet18, pretrained=False, ps=0.5, **options)


def text_learner(photos: Path, count: int, **options):
    import pandas as pd
    from fastai.text.all import AWD_LSTM, awd_lstm_lm_config, language_model_learner

    from winloaders import WinTextDataLoaders

    draws, words = random.Random(0), [f"word{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    table = pd.DataFrame({"text": [" ".join(draws.choices(words, k=draws.randint(10, 40))) for _ in range(count)]})
    dls = WinTextDataLoaders.from_df(table, text_col="text", is_lm=True, seed=0, bs=8, seq_len=24)
    config = {**awd_lstm_lm_config, "emb_sz": 64, "n_hid": 192}
    return language_model_learner(dls, AWD_LSTM, config, pretrained=False, **options)


LEARNERS = {"photos": photo_learner, "text": text_learner}


def train(model: str, photos: str, count: str) -> None:
    """The script that is killed. It logs each training batch, and at its end the weights and the tables."""
    import torch
    from fastai.basics import Callback, accuracy, set_seed

    from winloaders import ResumeCallback

    tables = []

    class Log(Callback):
        def after_step(self):
            with open("batches.log", "a") as log:
                print(json.dumps([len(tables), self.train_iter]), file=log)

        def after_fit(self):
            tables.append([list(map(float, row)) for row in self.recorder.values])

    set_seed(0)
    callbacks = [Log(), ResumeCallback(every_batches=EVERY)]
    learn = LEARNERS[model](Path(photos), int(count), path=".", metrics=accuracy, cbs=callbacks)
    learn.fine_tune(3)
    torch.save((learn.model.state_dict(), tables), "end.pt")


def batches_in(folder: Path) -> list[tuple[int, int]]:
    log = folder / "batches.log"
    return [tuple(json.loads(line)) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def run(command: list[str], folder: Path, until: tuple[int, int] | None = None, delay: float = 0) -> None:
    """To its end, or until `delay` seconds after it has trained on the batch `until`, or a later one."""
    before, deadline = len(batches_in(folder)), time.monotonic() + 900
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=log, stderr=log)
        try:
            while process.poll() is None and not (until and any(b >= until for b in batches_in(folder)[before:])):
                assert time.monotonic() < deadline, "it hangs"
                time.sleep(0.01)
            time.sleep(delay)
            log.seek(0)
            assert process.poll() == (None if until else 0), log.read().decode(errors="replace")
        finally:
            if process.poll() is None:
                process.kill()
            process.wait()


def saved_batch(folder: Path) -> tuple[int, int]:
    """The fit and the batch that come after the checkpoint."""
    import torch

    if not (file := folder / "models/resume.ckpt").exists():
        return 0, 0
    saved = torch.load(file, weights_only=True)
    for number, save in saved["saves"].items():
        return number, save["memory"]["Learner", "train_iter"]
    return sum(fit["ended"] for fit in saved["fits"]), 0


def compare(model: str, given: argparse.Namespace, whole: Path, broken: Path) -> None:
    import torch

    command = [sys.executable, str(Path(__file__).resolve()), "--train", model, str(given.photos), str(given.items)]
    run(command, whole)
    draws, total, in_saves = random.Random(given.seed), len(batches_in(whole)), 0
    for until in [*sorted(draws.sample(batches_in(whole)[: -total // 5], given.kills)), None]:
        before, start = len(batches_in(broken)), saved_batch(broken)
        run(command, broken, until, draws.uniform(0, 0.15))
        in_saves += (broken / "models/resume.ckpt.part").exists()
        assert batches_in(broken)[before] >= start, "it has repeated a batch from before the checkpoint"
    (weights, tables), (ours, our_tables) = (torch.load(folder / "end.pt") for folder in (whole, broken))
    assert our_tables == tables and all(torch.equal(ours[name], weights[name]) for name in weights)
    again = len(batches_in(broken)) - total
    print(f"{model}: the same weights and table after {given.kills} kills, {in_saves} of them in a save.", end=" ")
    print(f"{again} of {total} batches were trained on again.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=lambda text: Path(text).resolve(), help="one subfolder a class")
    parser.add_argument("--models", nargs="+", choices=LEARNERS, default=list(LEARNERS))
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--items", type=int, default=240)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    for model in given.models:
        with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as broken:
            compare(model, given, Path(whole), Path(broken))


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1:2] == ["--train"] else main()
