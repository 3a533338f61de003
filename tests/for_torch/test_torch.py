"""`WinTorchDL` against torch's own `DataLoader`."""

import copy
import inspect
import os
import pickle
import random
import traceback

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PROCESSES, STRATEGIES, WORKERS, Items, assert_same, linux_only, started, values
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, get_worker_info

import winloaders
from winloaders import WinTorchDL, WorkerError, WorkerFallbackWarning


def two_epochs(make_loader):
    torch.manual_seed(0)
    loader = make_loader()
    return [list(loader), list(loader), torch.rand(1)]


@pytest.mark.slow
@settings(max_examples=60)
@given(
    length=st.integers(1, 70),
    size=st.none() | st.integers(1, 24),
    drop_last=st.booleans(),
    shuffle=st.booleans(),
    strategy=st.sampled_from(STRATEGIES),
    count=st.integers(1, 3),
)
def test_any_shape_of_epoch_agrees_with_stock(length, size, drop_last, shuffle, strategy, count):
    data = Items(lambda index: {"id": index, "name": str(index), "pair": (np.float32(index), torch.ones(2))}, length)
    shape = {"batch_size": size, "shuffle": shuffle, "drop_last": drop_last and bool(size)}
    ours = two_epochs(lambda: started(WinTorchDL(data, strategy=strategy, num_workers=count, **shape)))
    assert_same(ours, two_epochs(lambda: DataLoader(data, **shape)))


class Batched(Items):
    def __getitems__(self, indices):
        return [self.make(index) * len(indices) for index in indices]


ARGUMENTS = {
    "sampler": lambda: {"batch_size": 4, "sampler": WeightedRandomSampler(range(64), 50)},
    "batch_sampler": lambda: {"batch_sampler": [list(range(start, start + 1 + start % 5)) for start in range(40)]},
    "collate_fn": lambda: {"batch_size": 4, "collate_fn": lambda items: {"sum": sum(items)}},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": torch.Generator().manual_seed(3)},
}


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("dataset, name", [*((Items, name) for name in ARGUMENTS), (Batched, "batch_sampler")])
def test_torchs_arguments(dataset, name, strategy, witness):
    more = {"strategy": strategy, "num_workers": 2, "prefetch_factor": 3, "persistent_workers": True}
    ours = two_epochs(lambda: started(WinTorchDL(dataset(witness), **ARGUMENTS[name](), **more)))
    stock = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    assert_same(ours, two_epochs(lambda: DataLoader(dataset(int), **ARGUMENTS[name](), **stock)))
    witness.confirm(strategy)


class Shards(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        worker = info.id if info else 0
        for number in range(5 + 6 * worker):
            yield torch.tensor([worker, number, random.random(), np.random.rand(), torch.rand(())])


class Offset(Items):
    offset = None

    def __getitem__(self, index):
        return index + self.offset + random.random()


def set_offset(worker):
    get_worker_info().dataset.offset = 100 * worker


STATEFUL = {
    "iterable": lambda cls, **more: cls(Shards(), 2, num_workers=2, **more),
    "worker_init_fn": lambda cls, **more: cls(
        Offset(None, 22), 4, True, num_workers=2, worker_init_fn=set_offset, **more
    ),
}


@linux_only
@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.parametrize("kind", STATEFUL)
def test_workers_with_state_behave_as_torchs(kind, strategy):
    expected = two_epochs(lambda: STATEFUL[kind](DataLoader))
    assert_same(two_epochs(lambda: STATEFUL[kind](WinTorchDL, strategy=strategy)), expected)


@linux_only
@pytest.mark.fastai
@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.parametrize("kind", STATEFUL)
def test_a_converted_loader_with_state_behaves_as_torchs(kind, strategy):
    ours = two_epochs(lambda: winloaders.WinDL.from_dl(STATEFUL[kind](DataLoader), strategy=strategy, num_workers=2))
    assert_same(ours, two_epochs(lambda: STATEFUL[kind](DataLoader)))


@pytest.mark.core
def test_an_iterable_dataset_comes_in_turns():
    batches = list(WinTorchDL(Shards(), 4, num_workers=2))
    assert [(int(batch[0, 0]), len(batch)) for batch in batches] == [(0, 4), (1, 4), (0, 1), (1, 4), (1, 3)]


def test_an_iterable_dataset_never_runs_on_threads():
    with pytest.warns(WorkerFallbackWarning, match="get_worker_info"):
        assert len(list(WinTorchDL(Shards(), 1, strategy="threads", num_workers=2))) == 5


@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_worker_with_state_raises_the_users_exception(strategy):
    class Awkward(Exception):
        def __init__(self, code, reason):
            super().__init__(f"{code}: {reason}")
            self.code, self.unpicklable = code, (n for n in ())

    def read(index):
        if index == 9:
            raise Awkward(404, "gone")
        return index

    seen = []
    with pytest.raises(Awkward, match="404: gone") as caught:
        seen.extend(WinTorchDL(Items(read), 4, worker_init_fn=abs, strategy=strategy, num_workers=2))
    assert values(seen) == list(range(8)) and caught.value.code == 404
    assert "raise Awkward" in traceback.extract_tb(caught.tb)[-1].line


def test_a_worker_with_state_is_not_replayed():
    dl = WinTorchDL(Items(lambda index: os._exit(3)), 4, worker_init_fn=abs, strategy=PROCESSES[0], num_workers=1)
    with pytest.raises(WorkerError, match="exit code 3"):
        list(dl)


def test_it_looks_like_a_torch_loader():
    dl = WinTorchDL(Items(abs), 5, strategy="threads", num_workers=2)
    assert list(inspect.signature(WinTorchDL).parameters)[:-6] == list(inspect.signature(DataLoader).parameters)
    assert len(dl) == len(iter(dl)) == 13 and dl.num_workers == 2
    assert type(pickle.loads(pickle.dumps(dl))) is DataLoader and copy.deepcopy(dl).plan == dl.plan
    dl.num_workers = 0
    assert dl.plan.strategy == "serial"


@pytest.mark.fastai
def test_a_subclass_keeps_its_own_iteration(witness):
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    dl = winloaders.WinDL.from_dl(Doubling(Items(witness), 4), strategy="threads", num_workers=2)
    assert values(dl) == list(range(0, 128, 2)) and witness.confirm("threads")


class Unsplit(IterableDataset):
    def __iter__(self):
        return iter(range(20))

    def __len__(self):
        return 20


@pytest.mark.parametrize("strategy", ["auto", "spawn"])
@pytest.mark.parametrize("converted", [False, pytest.param(True, marks=pytest.mark.fastai)])
def test_a_stream_gets_no_workers_unless_its_loader_asks_for_some(converted, strategy, monkeypatch):
    monkeypatch.setenv("WINLOADERS_NUM_WORKERS", "2")
    made = WinTorchDL(Unsplit(), 4, strategy=strategy)
    loaders = [made, copy.copy(made)]
    if converted:
        loaders = [winloaders.WinDL.from_dl(made), winloaders.WinDL.from_dl(DataLoader(Unsplit(), 4), num_workers=None)]
    for dl in loaders:
        assert values(dl) == list(range(20)) and dl.num_workers == 0
        assert dl.plan.strategy == "serial" and "pass num_workers=" in dl.plan.reason


def test_more_items_than_a_streams_length_get_torchs_warning():
    assert len(dl := WinTorchDL(Unsplit(), None, num_workers=2)) == 20
    with pytest.warns(UserWarning, match="Length of IterableDataset .* was reported to be 20.*get_worker_info"):
        assert sorted(dl) == sorted([*range(20)] * 2)


def past_errors(loader):
    seen, batches = [], iter(loader)
    for _ in range(40):
        try:
            seen.append(next(batches).tolist())
        except OSError as error:
            seen.append(error.errno)
        except StopIteration:
            return seen


@pytest.mark.slow
@pytest.mark.parametrize("init", [None, abs])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_next_goes_on_after_an_error(strategy, init, witness):
    def read(index):
        if index in (1, 45, 47, 52, 99):
            raise OSError(index, "truncated")
        return witness(index)

    init = init if strategy in PROCESSES else None
    loader = started(WinTorchDL(Items(read, 100), 10, strategy=strategy, num_workers=2, worker_init_fn=init))
    assert past_errors(loader) == past_errors(loader) == past_errors(DataLoader(loader.dataset, 10))
    witness.confirm(strategy)


def test_a_samplers_error_is_raised_once():
    def indices():
        yield from range(8)
        raise OSError(5, "gone")

    for data in Items(abs), list(range(64)):
        assert past_errors(WinTorchDL(data, 4, sampler=indices())) == [[0, 1, 2, 3], [4, 5, 6, 7], 5]


class Tagged(WinTorchDL[int]):
    def __init__(self, *args, tag="", **kwargs):
        super().__init__(*args, **kwargs)
        self.tag = tag


def test_a_users_subclass_keeps_its_class_through_pickling():
    copied = pickle.loads(pickle.dumps(Tagged(range(8), 4, tag="train", strategy="threads", num_workers=2)))
    assert (type(copied), copied.tag, copied.num_workers, copied.plan.strategy) == (Tagged, "train", 2, "threads")
    assert values(copied) == list(range(8))


def test_an_item_that_needs_worker_info_is_told_how_to_get_it():
    data = Items(lambda index: get_worker_info().id)
    with pytest.raises(AttributeError) as caught:
        list(WinTorchDL(data, 32, num_workers=2))
    assert "worker_init_fn" in "".join(traceback.format_exception(caught.value))
    assert set(values(WinTorchDL(data, 32, num_workers=2, worker_init_fn=abs))) == {0, 1}


@pytest.mark.fastai
def test_converting_an_indexed_loader_ignores_its_worker_count():
    assert (
        winloaders.WinDL.from_dl(DataLoader(Items(abs), 4, worker_init_fn=abs), strategy="spawn").plan.strategy
        == "spawn"
    )


@pytest.mark.fastai
def test_enable_puts_stock_loaders_on_the_engine_until_disable(witness):
    before, loader = dict(vars(DataLoader)), DataLoader(Items(witness), 4, collate_fn=lambda items: np.array(items))
    winloaders.enable(torch_loaders=True, strategy="spawn", num_workers=2)
    try:
        assert values(started(loader)) == list(range(64)) and loader.plan.strategy == "spawn"
        witness.confirm("spawn")
        assert values(DataLoader(Unsplit(), 4)) == list(range(20))
    finally:
        winloaders.disable()
    assert dict(vars(DataLoader)) == before and values(loader) == list(range(64))
    witness.confirm("serial")


def test_benchmark_workers_times_each_choice(capsys):
    loader = WinTorchDL(Items(lambda index: {"name": "x", "value": torch.ones(2)}), 8)
    table = loader.benchmark_workers(["threads"], [2], seconds=0.1)
    assert list(table.strategy) == ["serial", "threads"] and "Use strategy=" in capsys.readouterr().out
