"""A Lightning run that logs its batches. As a script, it is killed in mid-epoch."""

import json
import random

import psutil
import pytorch_lightning as pl
import torch

from winloaders import WinTorchDL


class Points:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.tensor([index, random.random()])


class Stream(torch.utils.data.IterableDataset):
    done = 0

    def __iter__(self):
        while self.done < 40:
            self.done += 1
            yield torch.tensor([self.done, 0.0])
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Model(pl.LightningModule):
    def __init__(self, log, kill_at):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(2, 1))
        self.file, self.kill_at = log, kill_at

    def training_step(self, batch, number):
        if self.global_step == self.kill_at:
            psutil.Process().kill()
        with open(self.file, "a") as log:
            print(json.dumps([self.current_epoch, number, batch.tolist()]), file=log)
        return self.layers(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


def fit(folder, name, seed, start=None, kill_at=None, stream=False, limit=None, by_epoch=False, **options):
    """Returns the logged batches. Checkpoints are named by their step."""
    pl.seed_everything(seed)
    loader = WinTorchDL(Stream(), 4) if stream else WinTorchDL(Points(), 4, shuffle=True, **options)
    when = {} if by_epoch else {"every_n_train_steps": 2}
    saver = pl.callbacks.ModelCheckpoint(f"{folder}/{name}", "{step}", save_top_k=-1, **when)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=3, accelerator="cpu", limit_train_batches=limit, callbacks=saver, **quiet)
    trainer.fit(Model(log := f"{folder}/{name}.log", kill_at), loader, ckpt_path=start)
    with open(log) as lines:
        return list(map(json.loads, lines))


if __name__ == "__main__":
    fit(".", "killed", seed=0, kill_at=15, strategy="threads", num_workers=3)
