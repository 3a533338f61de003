"""A torch script that knows nothing of winloaders: no guard, a lambda, and `num_workers=0`."""

import json
import os
import sys
import time
from pathlib import Path

before_torch = sorted({"torch", "numpy"} & sys.modules.keys())

from torch.utils.data import DataLoader, Dataset, IterableDataset

with open("top level", "a") as file:
    print("ran", file=file)


class Squares(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        time.sleep(0.005)
        Path(f"maker {os.getpid()} {'fastai' in sys.modules}").touch()
        return index * index


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(20))


def makers():
    return [file.name.split()[1:] for file in Path().glob("maker *")]


loader = DataLoader(Squares(), 4, num_workers=0, collate_fn=lambda items: items[:])
batches, deadline = list(loader), time.monotonic() + 200
while sys.argv[1] == "wait" and len(makers()) < 2 and time.monotonic() < deadline:  # workers take a while to start
    batches = list(loader)

report = {
    "squares": sum(batches, []) == sum(loader, []) == [index * index for index in range(64)],
    "workers": len(makers()) > 1,
    "fastai": any(imported == "True" for _, imported in makers()) or "fastai" in sys.modules,
    "stream": [int(item) for item in DataLoader(Stream(), None, num_workers=0)],
    "before_torch": before_torch,
    "arguments": sys.argv[1:],
}
print("report:", json.dumps(report))
sys.exit(7)
