"""Pinning and resuming follow torch's accelerator. A stand-in plays each kind; the `cuda` tests use a real one."""

import threading
import types

import pytest
import torch
from support import WORKERS, Items, started

import winloaders
from winloaders import WinTorchDL
from winloaders.core.job.seeding import read_random, write_random


@pytest.fixture
def accelerator(monkeypatch):
    """Make torch report an accelerator of `kind`. Returns its module, which keeps a generator's state."""

    def pretend(kind, initialized=True):
        module = types.SimpleNamespace(state=torch.tensor([1]), is_available=lambda: True)
        module.get_rng_state = lambda: module.state
        module.set_rng_state = lambda state: setattr(module, "state", state)
        if kind != "mps":
            module.is_initialized = lambda: initialized
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch, "get_device_module", {kind: module}.__getitem__)
        return module

    return pretend


class Pinnable:
    def __init__(self, items):
        self.items, self.pinned_by = list(items), []

    def pin_memory(self):
        self.pinned_by.append(threading.get_ident())
        return self


@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_workers_batches_are_pinned_once_and_off_the_training_thread(kind, strategy, accelerator):
    accelerator(kind)
    options = {"strategy": strategy, "num_workers": 2, "pin_memory": True}
    batches = list(started(WinTorchDL(Items(abs), 8, collate_fn=Pinnable, **options)))
    assert [item for batch in batches for item in batch.items] == list(range(64))
    assert [len(batch.pinned_by) for batch in batches] == [1] * 8
    assert threading.get_ident() not in {batch.pinned_by[0] for batch in batches[2:]}


@pytest.mark.slow
@pytest.mark.fastai
@pytest.mark.parametrize("strategy", WORKERS)
def test_a_fastai_loaders_batches_are_pinned_off_the_training_thread(strategy, accelerator):
    options = {"strategy": strategy, "num_workers": 2, "pin_memory": True}
    dl = winloaders.WinDL(Items(abs), 8, create_batch=Pinnable, retain=lambda made, _: made, **options)
    accelerator("cuda")
    assert threading.get_ident() not in {batch.pinned_by[0] for batch in list(started(dl))[2:]}


def test_nothing_is_pinned_for_mps(accelerator):
    accelerator("mps")
    dl = WinTorchDL(Items(abs), 8, collate_fn=Pinnable, pin_memory=True, num_workers=0)
    assert [batch.pinned_by for batch in dl] == [[]] * 8


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_a_loaders_state_has_the_accelerators_generator(kind, accelerator):
    module = accelerator(kind)
    saved, restored = (WinTorchDL(Items(abs), 8, num_workers=0) for _ in range(2))
    next(batches := iter(saved)), next(batches)
    restored.load_state_dict(saved.state_dict())
    module.state = torch.tensor([2])
    assert len(list(restored)) == 6 and module.state.tolist() == [1]


def test_a_generators_state_only_goes_to_its_own_kind_of_accelerator(accelerator):
    accelerator("cuda", initialized=False)
    on_cpu = read_random()
    assert len(on_cpu) == 3
    for states in [*on_cpu, "cuda", torch.tensor([7])], [*on_cpu, torch.tensor([7])]:  # the second is c5c5445's
        for kind, expected in ("cuda", [7]), ("mps", [1]):
            module = accelerator(kind)
            write_random(states)
            assert module.state.tolist() == expected
