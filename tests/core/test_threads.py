"""Threads have their own transforms and random state, and lock what they must share."""

import hashlib
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
from fastai.vision.augment import RandTransform
from support import Items, run_python, values

from winloaders import WinDL

pytestmark = pytest.mark.fastai


class Shift(RandTransform):
    """Like a random crop, it keeps its draw on itself between an image and its mask."""

    split_idx = None

    def before_call(self, item, split_idx):
        self.by = random.randrange(10**9)

    def encodes(self, x):
        return x + self.by


def seeding_twice(pair):
    seed, moved = np.random.randint(2**31), []
    for part in pair:
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        moved.append(part + random.randrange(10**6) + np.random.randint(10**6) + int(torch.randint(10**6, ())))
    return tuple(moved)


SHIFT = Shift()


@pytest.fixture
def hasty_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make, after_item",
    [
        (lambda index: (index, index), Shift()),
        (lambda index: SHIFT((index, index)), None),
        (lambda index: seeding_twice((index, index)), None),
    ],
    ids=["own copy", "global", "seed set twice"],
)
def test_an_image_and_its_mask_stay_aligned(make, after_item, hasty_switches, witness):
    data = Items(lambda index: make(witness(index) if index % 50 == 0 else index), 10_000)
    dl = WinDL(data, bs=50, after_item=after_item, strategy="threads", num_workers=4)
    images, masks = (torch.cat(parts) for parts in zip(*dl))
    assert torch.equal(images, masks) and images.unique().numel() > 9900
    assert dl.plan.strategy == "threads" and len(witness.take()) > 2


@pytest.mark.slow
def test_only_the_stage_that_shares_an_unknown_object_is_locked():
    inside = {name: threading.Lock() for name in ("read", "transform")}
    overlapped = {name: threading.Event() for name in inside}

    def stage(name, item):
        alone = inside[name].acquire(blocking=False)
        time.sleep(0.003)
        inside[name].release() if alone else overlapped[name].set()
        return item

    data = Items(lambda index: stage("read", index), 128)
    data.decoder = hashlib.md5()
    slow = [lambda item: stage("transform", item)] * 3
    dl = WinDL(data, bs=4, after_item=slow, strategy="threads", num_workers=4)
    for _ in zip(dl, dl.new()):  # two loaders over one object hold the same lock
        pass
    assert overlapped["transform"].is_set() and not overlapped["read"].is_set()
    assert "create_item runs under a lock" in dl.plan.reason


UNRELATED = random.Random(0)


def test_a_lock_leads_threads_to_no_generator_outside_the_pipeline():
    before = UNRELATED.getstate()
    dl = WinDL(Items(lambda index: SHIFT((index, index))), bs=4, strategy="threads", num_workers=2)
    assert len(list(dl)) == 16 and "create_item runs under a lock" in dl.plan.reason
    assert UNRELATED.getstate() == before


def test_other_threads_see_no_change_and_the_routing_is_undone():
    functions, threads = (random.random, np.random.rand, torch.manual_seed), torch.get_num_threads()
    dl = WinDL(Items(lambda index: random.random() + torch.rand(1).item()), bs=4, strategy="threads", num_workers=2)
    random.seed(5)
    draws = [random.random() for _ in dl]
    reference = random.Random(5)
    reference.random()  # the one draw by which an epoch advances a generator that its items use
    assert draws == [reference.random() for _ in range(16)]
    assert (random.random, np.random.rand, torch.manual_seed) == functions and not vars(random._inst).keys() - {
        "gauss_next"
    }
    seen = []
    (later := threading.Thread(target=lambda: seen.append(torch.get_num_threads()))).start()
    later.join()
    assert seen == [threads] == [torch.get_num_threads()] and len(set(values(dl))) == 64


@pytest.mark.parametrize(
    "look", ["list(thread_frames()) == [threading.get_ident()]", "_running_frames(sys.modules['__main__'])"]
)
def test_a_collection_while_we_look_at_other_threads_hangs_nothing(look):
    program = f"""
import gc, sys, threading
from winloaders.core.system.frames import thread_frames
from winloaders.run.script import _running_frames

for allocations in range(-3, 30):  # so that a collection falls due at each point of the call
    gc.collect(0)
    gc.set_threshold(10**6)
    cycle = [threading.local()]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(max(1, gc.get_count()[0] + allocations))
    assert {look}
print(gc.isenabled())
"""
    assert run_python("-c", program, timeout=120).stdout == "True\n"
