"""A user's script with no `__main__` guard. It trains in each framework, and prints the plan and who made items."""

import json
import multiprocessing
import os
from pathlib import Path

import pytorch_lightning as pl
import torch
from accelerate import Accelerator
from monai.data import DataLoader as MonaiLoader
from monai.data import Dataset as MonaiDataset
from monai.transforms import Compose, RandFlipd, ResizeWithPadOrCropd
from transformers import Trainer, TrainingArguments

import winloaders
from winloaders import WinDL, WinTorchDL

multiprocessing.set_start_method("spawn")
with open("top level", "a") as log:
    log.write("ran\n")
OPTIONS = {"strategy": "spawn", "num_workers": 2}


class Points:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return self.transform({"x": torch.full((1, 4, 4), index / 96)})


def noting(name):
    return lambda item: Path(f"{name} {os.getpid()}").touch() or item


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(4, 1), 0

    def forward(self, x):
        self.steps += 1
        return {"loss": self.layer(x).square().mean()}

    def training_step(self, batch, number):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

    def collate(self, items):
        return torch.utils.data.default_collate(items)

    def train_dataloader(self):
        loader = WinTorchDL(Points(noting("lightning")), 8, collate_fn=self.collate, **OPTIONS)
        loader.start_workers()
        return loader


def loop(model, loader):
    optimizer = model.configure_optimizers()
    for batch in loader:
        model(batch["x"])["loss"].backward()
        optimizer.step(), optimizer.zero_grad()


def report(name, model, loader):
    workers = {file.name for file in Path().glob(f"{name} *")} - {f"{name} {os.getpid()}"}
    print("result:", json.dumps([name, model.steps, loader.plan.strategy, bool(workers)]))


pl.seed_everything(0, workers=True)
trainer = pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(model := Model())
report("lightning", model, trainer.train_dataloader)

transforms = Compose([noting("monai"), ResizeWithPadOrCropd("x", 4), RandFlipd("x", 0.5)])
stock = MonaiLoader(MonaiDataset([{"x": torch.rand(1, 6, 6)} for _ in range(96)], transforms), batch_size=8)
(loader := WinDL.from_dl(stock, **OPTIONS)).start_workers()
loop(model := Model(), loader)
report("monai", model, loader)

winloaders.enable(torch_loaders=True, **OPTIONS)
(loader := Accelerator(cpu=True).prepare(WinTorchDL(Points(noting("accelerate")), 8, shuffle=True))).start_workers()
loop(model := Model(), loader)
report("accelerate", model, loader)

arguments = TrainingArguments("out", num_train_epochs=1, dataloader_num_workers=2, use_cpu=True, save_strategy="no")
trainer = Trainer(model := Model(), arguments, train_dataset=Points(noting("trainer")))
trainer.get_train_dataloader().start_workers()
trainer.train()
report("trainer", model, trainer.callback_handler.train_dataloader)
