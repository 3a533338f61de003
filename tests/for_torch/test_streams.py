"""Streams whose split or order lives in the workers."""

import pytest
import torch
from support import PROCESSES, values
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import winloaders
from winloaders import WinTorchDL
from winloaders.core.workers import pool
from winloaders.errors import WorkerWarning


@pytest.mark.parametrize("options", [{}, *({"strategy": name, "num_workers": 2} for name in PROCESSES)])
def test_a_datapipe_is_shuffled_alike_and_split(options):
    loader = WinTorchDL(IterableWrapper(range(20)).shuffle().sharding_filter(), 5, shuffle=True, **options)
    first, second = values(loader), values(loader)
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    assert loader.plan.strategy == options.get("strategy", "serial")


class CountsEpochs(IterableDataset):
    epochs = offset = set_ups = 0

    def __iter__(self):
        self.epochs += 1
        yield self.offset + 10 * self.epochs + self.set_ups


def count_set_up(worker):
    get_worker_info().dataset.set_ups += 1


def counting(**options):
    return WinTorchDL(CountsEpochs(), None, num_workers=2, worker_init_fn=count_set_up, **options)


@pytest.mark.core
def test_persistent_workers_keep_their_state_until_the_dataset_changes(monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.01)
    loader = counting(persistent_workers=True, idle_minutes=0)
    loader.start_workers()
    assert [list(loader) for _ in range(3)] == [[11, 11], [21, 21], [31, 31]]
    monkeypatch.undo()
    monkeypatch.setenv("UNRELATED", "1")
    other = counting(strategy="spawn")
    assert [list(other), list(other), list(loader)] == [[11, 11], [11, 11], [41, 41]]
    loader.dataset.offset = 100
    assert [list(loader), list(loader)] == [[111, 111], [121, 121]]


@pytest.mark.slow
def test_lost_persistent_state_gets_a_warning():
    loader = WinTorchDL(CountsEpochs(), None, num_workers=1, persistent_workers=True)
    assert list(loader) == [10]
    winloaders.shutdown()
    with pytest.warns(WorkerWarning, match="persistent_workers"):
        assert list(loader) == [10]
    assert list(loader) == [20]


class ByRank(IterableDataset):
    def __iter__(self):
        ranks = torch.distributed
        return iter([(ranks.get_rank(), ranks.get_world_size()) if ranks.is_initialized() else None])


def test_a_spawned_worker_knows_its_rank_for_as_long_as_the_main_process_has_one():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    loader = WinTorchDL(ByRank(), None, strategy="spawn", num_workers=1)
    torch.distributed.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
    try:
        assert list(loader) == [[2, 3]]
    finally:
        torch.distributed.destroy_process_group()
    assert list(loader) == [None]
