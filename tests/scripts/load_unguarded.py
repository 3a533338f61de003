"""A user's module that loads at its top level, with a class, a closure and a lambda of its own."""

import os
from pathlib import Path

from winloaders import WinTorchDL

with open("top level", "a") as log:
    log.write("ran\n")


def adding(amount):
    def add(number):
        Path(f"made by {os.getpid()}").touch()
        return number + amount

    return add


class Numbers:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 128

    def __getitem__(self, index):
        return self.transform(index)


dl = WinTorchDL(Numbers(adding(5)), 4, collate_fn=lambda items: items, strategy="spawn", num_workers=2)
dl.start_workers()
assert [number for batch in dl for number in batch] == list(range(5, 133))
print(dl.plan.strategy, len({path.name for path in Path().glob("made by *")} - {f"made by {os.getpid()}"}))
