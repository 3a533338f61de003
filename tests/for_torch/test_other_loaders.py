"""Loaders as libraries build them: subclasses with their own iterators, nested ones, and short-lived ones."""

import time
from itertools import islice

import pytest
import torch
from support import PROCESSES, WORKERS, Items, assert_same, linux_only, posix_only, started, values
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter, _SingleProcessDataLoaderIter

import winloaders
from winloaders import WinTorchDL, WorkerFallbackWarning
from winloaders.core.check.first_items import Check


@pytest.fixture(params=["enable", "from_dl"])
def ours(request):
    """Puts a loader on the engine, in either way."""

    def convert(loader, **options):
        if request.param == "from_dl":
            return WinTorchDL.from_dl(loader, **options)
        winloaders.enable(torch_loaders=True, **options)
        return loader

    yield convert
    winloaders.disable()


@pytest.fixture
def enable():
    yield lambda **options: winloaders.enable(torch_loaders=True, **options)
    winloaders.disable()


@pytest.fixture
def no_stock_workers(monkeypatch):
    monkeypatch.setattr("multiprocessing.process.BaseProcess.start", lambda process: pytest.fail("a stock worker"))


class Endless(DataLoader):
    """Keeps one iterator for all epochs."""

    iterator = None

    def __iter__(self):
        if self.iterator is None:
            self.iterator = self._get_iterator()
        return islice(self.iterator, 16)


class Negating(DataLoader):
    """Wraps torch's iterator."""

    def _get_iterator(self):
        return (-batch for batch in super()._get_iterator())


class Counting:
    def state_dict(self):
        return {"batches": self._num_yielded}


class CountingHere(Counting, _SingleProcessDataLoaderIter):
    pass


class CountingWorkers(Counting, _MultiProcessingDataLoaderIter):
    pass


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return CountingWorkers(self) if self.num_workers else CountingHere(self)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", WORKERS)
def test_a_subclass_that_keeps_or_wraps_torchs_iterator_gets_our_workers(strategy, ours, witness, no_stock_workers):
    order = [list(range(start, start + 4)) for start in range(0, 64, 4)]
    endless = started(ours(Endless(Items(witness), batch_sampler=order * 2, num_workers=2), strategy=strategy))
    assert values(endless) == values(endless) == list(range(64)) and endless.plan.strategy == strategy
    witness.confirm(strategy)
    endless.iterator = None
    for count in 0, 2:
        negating = started(ours(Negating(Items(witness), 4, num_workers=count), strategy=strategy))
        assert values(negating) == list(range(0, -64, -1)) and negating.plan.strategy == strategy
        witness.confirm(strategy)


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, pytest.param(1, marks=pytest.mark.core)])
def test_a_subclass_keeps_its_own_iterator_and_may_spawn_its_workers_with_a_lambda(count, ours, witness):
    context = "spawn" if count else None
    loader = ours(
        OwnIterator(Items(lambda index: witness(index)), 4, num_workers=count, multiprocessing_context=context)
    )
    batches = iter(loader)
    for number in range(16):
        assert batches.state_dict() == {"batches": number} and next(batches)[0] == 4 * number
    assert list(batches) == [] and batches.state_dict() == {"batches": 16} and "bypasses" in loader.plan.reason
    witness.confirm("spawn" if count else "serial")


class Shards(IterableDataset):
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        worker = get_worker_info()
        for index in range(worker.id, 21, worker.num_workers):
            yield torch.tensor([index, self.epochs, torch.randint(1000, ())])


@linux_only
def test_two_loaders_with_their_own_workers_give_stocks_batches(enable):
    def two_epochs():
        loaders = [
            OwnIterator(Shards(), 2, num_workers=2, persistent_workers=True, generator=torch.Generator().manual_seed(n))
            for n in range(2)
        ]
        return [pair for epoch in range(2) for pair in zip(*loaders)]

    enable()
    batches = two_epochs()
    winloaders.disable()
    assert_same(batches, two_epochs())


@posix_only  # on Windows, Python has by then started a process, which ends with a traceback
def test_an_own_iterator_whose_dataset_cant_be_sent_loads_here(enable):
    enable()
    source = (index for index in range(64))
    loader = OwnIterator(
        Items(lambda index: next(source)), 4, num_workers=2, timeout=60, multiprocessing_context="spawn"
    )
    with pytest.warns(WorkerFallbackWarning, match="(?s)in the main process.*variable source"):
        assert values(loader) == list(range(64))
    assert loader.plan.strategy == "serial" and loader.num_workers == 2


class Doubling(_SingleProcessDataLoaderIter):
    def _next_data(self):
        return super()._next_data().mul_(2)


class ChangesBatches(DataLoader):
    def _get_iterator(self):
        return Doubling(self)


class AllItsOwn(DataLoader):
    def __iter__(self):
        return (torch.tensor([2 * self.dataset[index]]) for index in range(len(self.dataset)))


class OwnThreads(DataLoader):
    def _get_iterator(self):
        return AllItsOwn.__iter__(self)


@pytest.mark.parametrize("kind, count", [(ChangesBatches, 0), (AllItsOwn, 2), (OwnThreads, 2), (OwnThreads, 0)])
def test_a_loader_that_bypasses_us_says_so(kind, count, ours, witness):
    loader = ours(kind(Items(witness), 4, num_workers=count), strategy="spawn")
    assert values(loader) == list(range(0, 128, 2))
    assert loader.plan.num_workers == 0 and "bypasses winloaders" in loader.plan.reason
    witness.confirm("serial")


@pytest.mark.fastai
def test_a_fastai_loader_that_bypasses_us_says_so():
    from fastai.data.load import DataLoader

    class Own(DataLoader):
        def __iter__(self):
            return iter(self.dataset)

    loaders = [Own(range(8), after_item=abs), winloaders.WinDL.from_dl(Own(range(8), after_item=abs))]
    winloaders.enable()
    try:
        assert all(list(loader) == list(range(8)) and "bypasses" in loader.plan.reason for loader in loaders)
    finally:
        winloaders.disable()


def test_disable_restores_subclasses_that_were_defined_meanwhile(enable):
    before = dict(vars(OwnIterator))
    enable()

    class Later(DataLoader):
        def __iter__(self):
            return iter(())

    assert hasattr(Later.__iter__, "__wrapped__")
    winloaders.disable()
    assert dict(vars(OwnIterator)) == before and not hasattr(Later.__iter__, "__wrapped__")


class Patches:
    """Cuts each item of an inner loader in two."""

    def __init__(self, inner, eager):
        self.inner, self.halves = inner, []
        self.iterator = iter(inner) if eager else None

    def __len__(self):
        return 2 * len(self.inner)

    def __getitem__(self, index):
        self.iterator = self.iterator or iter(self.inner)
        self.halves = self.halves or [int(next(self.iterator))] * 2
        return self.halves.pop()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", *WORKERS])
@pytest.mark.parametrize("eager", [True, False])
def test_a_datasets_own_loader_gets_the_workers(strategy, eager, enable, witness, no_stock_workers):
    enable(strategy=strategy, fallback=False)
    inner = started(DataLoader(Items(lambda index: time.sleep(0.01) or witness(index), 40), num_workers=2))
    outer = DataLoader(Patches(inner, eager), 4)
    assert values(outer) == [index // 2 for index in range(80)] and "a loader of its own" in outer.plan.reason
    witness.confirm(inner.plan.strategy)
    assert inner.plan.num_workers and list(outer.dataset.iterator) == []


@pytest.fixture
def checks(monkeypatch):
    """Whether each check was thorough."""
    made, begin = [], Check.begin
    monkeypatch.setattr(Check, "begin", lambda check: made.append(check.thorough) or begin(check))
    return made


@pytest.mark.parametrize("strategy", WORKERS)
def test_a_new_loader_for_each_epoch_gets_one_thorough_check(strategy, checks, witness):
    data = Items(witness)
    for _ in range(3):
        assert values(started(WinTorchDL(data, 4, strategy=strategy, collate_fn=lambda i: torch.tensor(i))))
        witness.confirm(strategy)
    assert checks == [True, False, False]
    assert values(started(WinTorchDL(data, 4, strategy=strategy, collate_fn=lambda i: -torch.tensor(i))))
    assert checks[3:] == [True]


def test_a_table_that_items_slice_gets_one_thorough_check(checks):
    import pandas as pd

    table = pd.DataFrame({"a": range(64), "b": range(64)})
    views = []
    loader = WinTorchDL(Items(lambda index: int(table["a"].iloc[index])), 4, strategy="threads")
    for _ in range(3):
        views.append(table[:5])
        assert values(loader) == list(range(64))
    assert checks.count(True) == 1


def test_taking_one_batch_from_each_iterator_soon_starts_no_workers(checks, witness):
    loader = started(WinTorchDL(Items(witness), 4, strategy=PROCESSES[0]))
    for _ in range(10):
        assert next(iter(loader)).tolist() == [0, 1, 2, 3]
    assert len(checks) == 2 and loader.plan.strategy == "serial"
    assert values(loader) == list(range(64)) and loader.plan.strategy == PROCESSES[0]
    witness.confirm(PROCESSES[0])


def test_from_dl_takes_only_torch_loaders():
    with pytest.raises(TypeError, match="not a list"):
        WinTorchDL.from_dl([1, 2])
