"""Loads until it is interrupted or killed. Usage: keep_loading.py STRATEGY [stuck]"""

import re
import signal
import sys
import time

import psutil
import torch

from winloaders import WinTorchDL

signal.signal(signal.SIGINT, signal.default_int_handler)  # a test runner may have started us with it ignored
stuck = "stuck" in sys.argv


class Photos:
    def __len__(self):
        return 400

    def __getitem__(self, index):
        if stuck and index >= 28:
            re.match("(a*)*b", "a" * 80)  # holds the GIL for good
        time.sleep(0.01)
        return torch.full([9000], index)


dl = WinTorchDL(Photos(), 4, strategy=sys.argv[1], num_workers=2)
dl.start_workers()
try:
    for _ in range(50):
        for number, _ in enumerate(dl):
            if number == 5:
                print(*(child.pid for child in psutil.Process().children()), flush=True)
except KeyboardInterrupt:
    print("interrupted", flush=True)
assert torch.cat(list(dl))[:, 0].tolist() == list(range(400))
print("loaded again", flush=True)
unfinished = iter(dl)
[next(unfinished) for _ in range(3)]
