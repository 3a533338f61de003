"""One of two ranks on the CPU. Writes what it saw to a file. Usage: two_ranks.py torch|fastai|raise"""

import json
import os
import random
import sys
from pathlib import Path

import torch

rank, mode = int(os.environ["RANK"]), sys.argv[1]
meeting = "env://" if "TORCHELASTIC_RUN_ID" in os.environ else Path("rendezvous").resolve().as_uri()
torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
torch.manual_seed(0), random.seed(0)
Path(f"rank in {os.getpid()}").touch()


class Points:
    def __len__(self):
        return 96

    def __getitem__(self, index):
        Path(f"made by {os.getpid()}").touch()
        if mode == "raise" and rank == 1 and index == 71:
            raise KeyError("no label")
        return torch.tensor([float(index), random.random()]), torch.zeros(1)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(6)[torch.distributed.get_rank() :: torch.distributed.get_world_size()])


epochs = []
if mode == "fastai":
    from fastai.basics import Callback, DataLoaders, Learner
    from fastai.distributed import DistributedDL

    from winloaders import AutoWorkersCallback, WinDataLoaders

    def broadcast(self, indices, source):  # fastai's own moves them to CUDA
        torch.distributed.broadcast(indices := torch.tensor(indices), source)
        return indices.tolist()

    DistributedDL._broadcast = broadcast

    class Collect(Callback):
        run_valid = False

        def before_train(self):
            epochs.append([])

        def before_batch(self):
            epochs[-1] += self.x.tolist()

    stock = DataLoaders.from_dsets(Points(), Points(), bs=4, num_workers=0)
    options = {"strategy": "spawn" if sys.platform != "linux" else "fork"}
    for dls, callbacks in (WinDataLoaders.from_dls(stock, **options), []), (stock, [AutoWorkersCallback(**options)]):
        learn = Learner(dls, torch.nn.Linear(2, 1), loss_func=torch.nn.MSELoss(), cbs=[Collect(), *callbacks])
        with learn.distrib_ctx(sync_bn=False, cpu=True):
            learn.fit(1, 1e-5)
else:
    from winloaders import WinTorchDL

    sampler = torch.utils.data.DistributedSampler(Points(), shuffle=mode == "torch")
    dl = WinTorchDL(Points(), 4, sampler=sampler, strategy="spawn")
    dl.start_workers()
    for epoch in range(2):
        sampler.set_epoch(epoch)
        epochs.append([row for points, _ in dl for row in points.tolist()])
    if meeting == "env://":
        stream = WinTorchDL(Stream(), None, strategy="spawn", num_workers=1)
        Path(f"stream {rank}").write_text(json.dumps(list(stream)))

Path(f"rank {rank}").write_text(json.dumps(epochs))
