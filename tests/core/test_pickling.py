"""Whatever a pipeline holds reaches the workers, or it loads on threads with one warning."""

import collections
import dataclasses
import enum
import functools
import hashlib
import json
import os
import re
import types
import warnings

import numpy as np
import pytest
import torch
from support import PROCESSES, WORKERS, Items, started, values

import winloaders
from winloaders import WinTorchDL, WorkerError, WorkerFallbackWarning


def recursive_cache():
    @functools.lru_cache(maxsize=4)
    def count(n):
        return 0 if n == 0 else 1 + count(n - 1)

    return count


def forwarding_wrapper():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    return functools.partial(lambda wrapper, index: wrapper.index(index), Wrapper(list(range(64))))


def local_types():
    class Colour(enum.Enum):
        RED = 0

    @dataclasses.dataclass
    class Shift:
        by: int

    point, shift = collections.namedtuple("Point", "x")(0), Shift(0)
    return lambda index: index + point.x + shift.by + Colour.RED.value


def views_and_modules():
    keys, parser = dict.fromkeys(range(64)).keys(), json
    return lambda index: parser.loads(str(list(keys)[index]))


def tensor_views():
    rows = list(torch.arange(64).repeat(5000, 1).T)
    columns = np.tile(np.arange(128) // 2, (5000, 1))[:, ::2]
    return lambda index: int(rows[index][-1] + columns[-1, index]) // 2


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("kind", [recursive_cache, forwarding_wrapper, local_types, views_and_modules, tensor_views])
@pytest.mark.fastai
def test_what_standard_pickle_refuses_reaches_the_workers(kind, strategy, witness):
    dl = started(winloaders.WinDL(Items(kind()), bs=4, after_item=witness, strategy=strategy, num_workers=2))
    assert values(dl) == list(range(64))
    witness.confirm(strategy)


class Tokenizer:
    def __init__(self):
        self.core = hashlib.blake2b()


class Words(Items):
    def __init__(self, witness):
        super().__init__(witness)
        self.tok = Tokenizer()

    def __getitem__(self, index):
        return super().__getitem__(index % self.tok.core.digest_size)


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.fastai
def test_one_warning_names_the_object_and_the_fix(witness):
    dls = winloaders.WinDataLoaders.from_dsets(Words(witness), Words(witness), bs=4, strategy="spawn", num_workers=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for loader in [*dls.loaders, dls.valid.new()] * 2:
            assert sorted(values(loader)) == list(range(64))
    [warning] = caught
    assert warning.category is WorkerFallbackWarning and warning.filename.endswith("support.py")
    for part in ("with 2 threads", "dataset.tok.core (blake2b) can't be pickled", "core = per_worker(", "under a lock"):
        assert part in str(warning.message)
    assert dls.train.plan.strategy == "threads" and "dataset.tok.core" in dls.train.plan.reason
    witness.confirm("threads")

    strict = winloaders.WinDL(Words(witness), bs=4, strategy="spawn", num_workers=2, fallback=False)
    with pytest.raises(WorkerError, match=re.escape(str(warning.message))):
        list(strict)


def test_the_path_leads_into_a_long_list():
    items = [{"id": index} for index in range(5000)]
    items[4321]["hash"] = hashlib.sha256()
    dl = WinTorchDL(Items(items.__getitem__), strategy="spawn")
    assert "dataset.make[4321]['hash'] (HASH)" in dl.plan.reason


@pytest.mark.slow
def test_processes_come_back_once_the_cause_is_mended(witness):
    dl = WinTorchDL(Words(witness), 4, strategy="spawn", num_workers=2)
    with pytest.warns(WorkerFallbackWarning):
        list(dl)
    witness.confirm("threads")
    dl.dataset.tok.core = types.SimpleNamespace(digest_size=64)
    assert values(started(dl)) == list(range(64))
    witness.confirm("spawn")


class FailsToUnpickle:
    def __init__(self):
        self.value = 0

    def __setstate__(self, state):
        raise RuntimeError("no way back")


class ExitsAtUnpickling:
    value = 0

    def __reduce__(self):
        return exit_elsewhere, (os.getpid(),)


def exit_elsewhere(main):
    if os.getpid() != main:
        raise SystemExit("not here")
    return ExitsAtUnpickling()


@pytest.mark.parametrize("kind, said", [(FailsToUnpickle, "no way back"), (ExitsAtUnpickling, "not here")])
def test_a_failure_at_unpickling_ends_on_threads(kind, said, witness):
    data = Items(functools.partial(lambda held, index: witness(index + held.value), kind()))
    dl = WinTorchDL(data, 4, strategy="spawn", num_workers=2)
    with pytest.warns(WorkerFallbackWarning, match=said):
        assert values(started(dl)) == list(range(64))
    witness.confirm("threads")


@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_batch_that_cant_be_sent_back_ends_on_threads(strategy):
    def collate(items):
        return items, hashlib.sha256() if 40 in items else None

    dl = started(WinTorchDL(Items(abs), 4, collate_fn=collate, strategy=strategy, num_workers=2))
    with pytest.warns(WorkerFallbackWarning, match="can't be sent back"):
        assert [item for items, _ in dl for item in items] == list(range(64))
    assert dl.plan.strategy == "threads"


def test_a_worker_writes_only_to_its_own_view_of_a_large_array():
    table = np.zeros((64, 4096))

    def make(index):
        table[index] += 1
        return table[index, 0]

    dl = started(WinTorchDL(Items(make), 4, strategy="spawn", num_workers=1))
    with pytest.warns(WorkerFallbackWarning, match="writes to .*table"):
        assert values(dl) == [1] * 64
    assert (table == 1).all()


VIEWS = {
    "unfold": lambda: torch.arange(9000.0)[5:].unfold(0, 512, 1),
    "expand": lambda: torch.arange(512.0).expand(8000, 512),
    "sliding_window_view": lambda: np.lib.stride_tricks.sliding_window_view(np.arange(9000.0)[5:], 512),
    "transposed": lambda: np.arange(64_000.0).reshape(100, 10, 8, 8).transpose(0, 3, 1, 2),
    "reversed": lambda: np.asfortranarray(np.arange(64_000.0).reshape(100, 640))[::-1, 3:],
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_reaches_workers_as_a_view(kind, witness):
    view = VIEWS[kind]()

    def make(index):
        return witness((view.stride() if torch.is_tensor(view) else view.strides, view[index].tolist()))

    dl = started(WinTorchDL(Items(make), 4, collate_fn=list, strategy="spawn", num_workers=2))
    assert [item for batch in dl for item in batch] == list(map(make, range(64)))
    witness.confirm("spawn")
