"""A restored loader gives the rest of the epoch and the epochs after it."""

import io
import json
import random
import time
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.basics import DataLoaders, SkipItemException, TfmdDL, set_seed
from fastai.callback.data import WeightedDL
from fastai.tabular.core import TabularPandas
from fastai.text.data import LMDataLoader, SortedDL
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import PROCESSES, SCRIPTS, STRATEGIES, Items, assert_same, run_python, started, values
from torch.utils.data import DistributedSampler, IterableDataset, WeightedRandomSampler, get_worker_info

from winloaders import WinDataLoaders, WinDL, WinTorchDL, WorkerError
from winloaders.errors import WorkerWarning

pytestmark = pytest.mark.fastai


def noisy(index):
    return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


def some_missing(index):
    if index % 5 == 3:
        raise SkipItemException
    return noisy(index)


class InPlace:
    """Each order depends on the one before, and on a count of epochs."""

    def __init__(self):
        self.order, self.turn = list(range(22)), 0

    def __iter__(self):
        self.turn += 1
        random.shuffle(self.order)
        return iter(self.order[self.turn :] + self.order[: self.turn])


class Buckets:
    """Shuffles its own batches in place, and the items in each."""

    def __init__(self, kind):
        self.buckets = {size: [kind(range(n, n + size)) for n in range(0, 9, size)] for size in (2, 3)}

    def __len__(self):
        return 8

    def __iter__(self):
        for batches in self.buckets.values():
            random.shuffle(batches)
            for batch in batches:
                np.random.shuffle(batch)
        return iter([list(map(int, batch)) for batches in self.buckets.values() for batch in batches])


class Twice(WinDL):
    def create_batches(self, samples):
        for batch in super().create_batches(samples):
            yield from (batch, -batch)


def pairs(items):
    items = list(items)
    return zip(items[::2], items[::-2])


def texts():
    return [torch.arange(10 * n, 10 * n + 3 + n % 6) for n in range(12)]


def table():
    return TabularPandas(pd.DataFrame({"x": np.arange(22.0), "y": 0.0}), cont_names="x", y_names="y")


LOADERS = {
    "torch": lambda **o: WinTorchDL(Items(noisy, 22), 4, shuffle=True, **o),
    "unbatched": lambda **o: WinTorchDL(Items(noisy, 6), None, shuffle=True, **o),
    "generator": lambda **o: WinTorchDL(
        Items(noisy, 20), 4, shuffle=True, generator=torch.Generator().manual_seed(random.randrange(99)), **o
    ),
    "weighted": lambda **o: WinTorchDL(Items(noisy, 22), 4, sampler=WeightedRandomSampler(range(22), 19), **o),
    "own sampler": lambda **o: WinTorchDL(Items(noisy, 22), 4, sampler=InPlace(), **o),
    "buckets": lambda **o: WinTorchDL(Items(noisy, 22), batch_sampler=Buckets(list), **o),
    "buckets of arrays": lambda **o: WinTorchDL(Items(noisy, 22), batch_sampler=Buckets(np.array), **o),
    "torch in memory": lambda **o: WinTorchDL(torch.arange(22), 4, shuffle=True, **o),
    "fastai": lambda **o: WinDL(Items(noisy, 22), 4, True, after_batch=lambda b: b + torch.rand(()), **o),
    "skipping": lambda **o: WinDL(Items(some_missing, 30), 4, True, drop_last=True, **o),
    "fastai in memory": lambda **o: WinDL([n if n % 4 else None for n in range(28)], 4, True, **o),
    "fastai weighted": lambda **o: WinDL.from_dl(WeightedDL(Items(noisy, 22), 4, range(22), shuffle=True), **o),
    "language model": lambda **o: WinDL.from_dl(LMDataLoader(texts(), bs=2, seq_len=6, shuffle=True), **o),
    "sorted": lambda **o: WinDL.from_dl(SortedDL([(t,) for t in texts()], bs=1, shuffle=True), **o),
    "tabular": lambda **o: WinDL.from_dl(table().dataloaders(bs=4).train, **o),
    "own batches": lambda **o: Twice(Items(abs, 10), 4, True, **o),
    "own chunks": lambda **o: WinDL(Items(noisy, 10), 2, True, chunkify=pairs, **o),
}


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(batches):
    """A model draws between the batches."""
    return [(batch, torch.rand(1)) for batch in batches]


def compare(make, make_again, cut, epochs_before=1):
    set_seed(0)
    loader = make()
    for _ in range(epochs_before):
        train(loader)
    train(islice(batches := iter(loader), cut))
    state = stored(loader.state_dict())
    expected = [train(batches), train(loader), train(loader)]
    set_seed(1)
    restored = make_again()
    restored.load_state_dict(state)
    if not state["epoch"]:  # it was saved between epochs
        expected = [epoch for epoch in expected if epoch]
    assert_same([train(restored) for _ in expected], expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOADERS)
@settings(max_examples=6)
@given(
    cut=st.integers(0, 7),
    before=st.integers(0, 2),
    first=st.sampled_from(["serial", "threads"]),
    second=st.sampled_from(["serial", "threads", PROCESSES[0]]),
    count=st.integers(1, 3),
)
def test_any_loader_goes_on_from_any_batch(kind, cut, before, first, second, count):
    make = LOADERS[kind]
    compare(lambda: make(strategy=first, num_workers=2), lambda: make(strategy=second, num_workers=count), cut, before)


class Stop(Exception):
    pass


SIZED = ["torch", "generator", "weighted", "buckets", "torch in memory", "fastai", "language model", "sorted"]
LOOPS = {
    "for": lambda loader, left: iter(loader),
    "islice": islice,
    "zip": lambda loader, left: (batch for _, batch in zip(range(left), loader)),
}


def run_loop(kinds, loop, strategy, saved, stop_after):
    """Three epochs of training and validation, from `saved`. It can stop after any batch, and after any pass."""
    set_seed(len(saved["log"]) + 100 if saved else 0)
    loaders = [LOADERS[kind](strategy=strategy, num_workers=2) for kind in kinds]
    for loader, state in zip(loaders, saved.get("states", ())):
        loader.load_state_dict(state)
    log, chances = saved.setdefault("log", []), iter(range(10**6))

    def may_stop(turn, done):
        if next(chances) == stop_after:
            saved.update(turn=turn, done=done, states=stored([loader.state_dict() for loader in loaders]))
            raise Stop

    for turn in range(saved.get("turn", 0), 6):
        loader, done = loaders[turn % 2], saved.pop("done", 0)
        batches = LOOPS[loop](loader, len(loader) - done)
        for number, batch in enumerate(batches, done + 1):
            log.append((batch, torch.rand(1)))
            if loop == "for" or number < len(loader):  # the others would never ask for the empty rest
                may_stop(turn, number)
        del batches
        may_stop(turn + 1, 0)
    return log


@pytest.mark.slow
@settings(max_examples=30, phases=[Phase.generate])
@given(
    kinds=st.tuples(st.sampled_from(SIZED), st.sampled_from(SIZED)),
    loop=st.sampled_from(list(LOOPS)),
    stops=st.lists(st.integers(0, 12), min_size=1, max_size=5),
    strategy=st.sampled_from(["serial", "threads"]),
)
def test_a_loop_that_is_stopped_again_and_again_gets_the_unbroken_runs_batches(kinds, loop, stops, strategy):
    saved = {}
    for stop_after in [*stops, None]:
        with suppress(Stop):
            log = run_loop(kinds, loop, strategy, saved, stop_after)
            break
    assert_same(log, run_loop(kinds, loop, strategy, {}, None))


@pytest.mark.parametrize("kind", [WinDL, WinTorchDL])
def test_a_state_after_the_last_batch_starts_the_next_epoch_once_the_iterator_is_gone(kind):
    def rest(state):
        (restored := kind(range(8), 2, num_workers=0)).load_state_dict(state)
        return values(restored)

    batches = iter(loader := kind(range(8), 2, num_workers=0))
    assert len(list(islice(batches, 4))) == 4 and rest(loader.state_dict()) == []
    del batches
    assert rest(loader.state_dict()) == rest({}) == list(range(8))
    assert len(list(islice(loader, 3))) == 3 and rest(loader.state_dict()) == [6, 7]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", [WinDL, WinTorchDL])
def test_the_skipped_items_are_not_made(kind, strategy, witness, tmp_path):
    def make(index):
        (tmp_path / f"item {index}").touch()
        return witness(index)

    loader = kind(range(96), 4, num_workers=0)
    list(islice(loader, 5))
    restored = started(kind(Items(make, 96), 4, strategy=strategy, num_workers=2))
    restored.load_state_dict(loader.state_dict())
    assert values(restored) == list(range(20, 96))
    assert {int(file.name.split()[1]) for file in tmp_path.glob("item *")} == set(range(20, 96))
    witness.confirm(strategy)


@pytest.mark.parametrize("kind", ["torch", "own sampler", "fastai", "language model"])
def test_a_resumed_epoch_can_be_saved_again(kind):
    def make():
        return LOADERS[kind](num_workers=0)

    train(loader := make())
    train(islice(batches := iter(loader), 1))
    state, expected = loader.state_dict(), [train(batches), train(loader)]
    (second := make()).load_state_dict(state)
    between = train(islice(second, 2))
    state = stored(second.state_dict())
    (third := make()).load_state_dict(state)
    assert_same([between + train(third), train(third)], expected)


def test_set_epoch_is_restored_in_mid_epoch_and_obeyed_between_epochs():
    def make():
        return WinTorchDL(range(24), 4, sampler=DistributedSampler(range(24), 2, 0))

    (loader := make()).sampler.set_epoch(3)
    next(batches := iter(loader))
    (restored := make()).load_state_dict(loader.state_dict())
    assert values(restored) == values(batches)
    restored.load_state_dict(loader.state_dict())
    for each in loader, restored:
        each.sampler.set_epoch(4)
    assert values(restored) == values(loader)


@pytest.mark.parametrize("kind", ["fastai", "generator"])
def test_a_look_at_one_batch_neither_counts_nor_uses_the_state_up(kind):
    loader, restored = (LOADERS[kind](num_workers=0) for _ in range(2))
    next(batches := iter(loader))
    loader.one_batch() if kind == "fastai" else next(iter(loader))
    next(batches)
    restored.load_state_dict(loader.state_dict())
    expected = [train(batches), train(loader)]
    restored.one_batch() if kind == "fastai" else iter(restored)
    assert_same([train(restored), train(restored)], expected)


def test_a_batch_that_raised_is_tried_again_unless_the_loop_went_on():
    batches = iter(loader := WinTorchDL(Items(lambda index: 1 // (index - 2), 8), 2, num_workers=0))
    restored = WinTorchDL(range(8), 2)
    next(batches), pytest.raises(ZeroDivisionError, next, batches)
    restored.load_state_dict(loader.state_dict())
    assert values(restored) == [2, 3, 4, 5, 6, 7]
    next(batches)
    restored.load_state_dict(loader.state_dict())
    assert values(restored) == [6, 7]


def test_dataloaders_resume_together_and_forget_an_epoch_that_was_left():
    def make():
        return DataLoaders.from_dsets(Items(noisy, 20), Items(noisy, 8), bs=4, num_workers=0)

    dls, restored = WinDataLoaders.from_dls(make()), WinDataLoaders.from_dls(make(), num_workers=0)
    next(iter(dls.valid))
    train(islice(batches := iter(dls.train), 2))
    restored.load_state_dict(stored(dls.state_dict()))
    expected = [train(batches), train(dls.valid), train(dls.train)]
    restored = WinDataLoaders.from_dls(restored, strategy="threads", num_workers=2)
    assert_same([train(restored.train), train(restored.valid), train(restored.train)], expected)


@pytest.mark.parametrize("kind", [WinDL, WinTorchDL])
def test_a_state_that_does_not_fit_is_refused(kind):
    next(iter(loader := kind(range(20), 4)))
    state = loader.state_dict()
    for other, wrong, said in [
        (kind(range(21), 4), state, "dataset length is 20, not 21"),
        (kind(range(20), 5), state, "batch size is 4, not 5"),
        (kind(range(20), 4), {**state, "version": 99}, "Upgrade"),
        (kind(range(20), 4), {"_num_yielded": 1}, "not a state"),
        (kind(range(20), 4), WinDataLoaders(TfmdDL(range(20), 4)).state_dict(), "into a DataLoaders"),
    ]:
        with pytest.raises(ValueError, match=said):
            other.load_state_dict(wrong)
        assert values(other) == list(range(len(other.dataset)))


def test_an_order_that_cannot_be_drawn_again_is_refused():
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(64).tolist())

    next(iter(loader := WinTorchDL(range(64), 16, sampler=Unseeded())))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="other indices"):
        list(loader)


class Counting(IterableDataset):
    done = 0

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        while self.done < 5 + 6 * worker:
            self.done += 1
            yield torch.tensor([worker, self.done, random.random()])
        self.done = 0


class Resumable(Counting):
    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Negated(WinDL):
    def create_batches(self, samples):
        for batch in super().create_batches(samples):
            yield -batch * torch.rand(())


STREAMS = {
    "own batches": lambda: Negated(Resumable(), 2, indexed=False),
    "here": lambda: WinTorchDL(Resumable(), 2),
    "fastai": lambda: WinDL(Resumable(), 2, indexed=False),
    "workers": lambda: WinTorchDL(Resumable(), 2, strategy="spawn", num_workers=2),
    "worker_init_fn": lambda: WinTorchDL(Items(noisy, 15), 2, True, worker_init_fn=abs, num_workers=2),
}


@pytest.mark.parametrize("cut", [1, 2, 7])
@pytest.mark.parametrize("kind", STREAMS)
def test_streams_and_workers_with_state_go_on(kind, cut):
    compare(STREAMS[kind], STREAMS[kind], cut, epochs_before=0)


def test_a_stream_needs_its_own_state_and_its_worker_count():
    next(iter(loader := WinTorchDL(Counting(), 2)))
    with pytest.warns(WorkerWarning, match="state_dict"):
        state = loader.state_dict()
    with pytest.raises(WorkerError, match="can't be resumed in mid-epoch"):
        loader.load_state_dict(state)
    list(loader)
    loader.load_state_dict(loader.state_dict())
    next(iter(loader := STREAMS["here"]()))
    with pytest.raises(ValueError, match="number of workers is 0, not 2"):
        STREAMS["workers"]().load_state_dict(loader.state_dict())


class Buffered(IterableDataset):
    """Its state is large and slow to copy. It shuffles with the generator that the model draws from too."""

    def __init__(self, seeded=True, interrupted_at=None):
        self.read, self.buffer, self.copies = 0, [], 0
        self.seeded, self.interrupted_at = seeded, interrupted_at

    def __iter__(self):
        worker = info.id if (info := get_worker_info()) else 0
        while self.read < 21 or self.buffer:
            while self.read < 21 and len(self.buffer) < 6:
                self.buffer.append(self.read)
                self.read += 1
            if self.read == self.interrupted_at:
                raise KeyboardInterrupt
            noise = 0 if self.seeded else random.SystemRandom().randrange(2**40)
            yield torch.tensor([worker, self.buffer.pop(torch.randint(len(self.buffer), ())), noise])
        self.read = 0

    def state_dict(self):
        time.sleep(0.15)
        self.copies += 1
        return {"read": self.read, "buffer": self.buffer, "ballast": torch.zeros(40_000)}

    def load_state_dict(self, state):
        self.read, self.buffer = state["read"], state["buffer"]


BUFFERED = {
    "here": lambda **given: WinTorchDL(Buffered(**given), 2),
    "fastai": lambda **given: WinDL(Buffered(**given), 2, indexed=False),
    "fastai with a length": lambda **given: WinDL(Buffered(**given), 2, indexed=False, n=19),
    "workers": lambda **given: WinTorchDL(Buffered(**given), 2, strategy="spawn", num_workers=2),
}


@pytest.mark.parametrize("kind", ["here", "fastai"])
def test_a_large_state_is_not_copied_for_each_batch(kind):
    loader = BUFFERED[kind]()
    assert len(list(loader)) == 11
    assert loader.dataset.copies == 1


def test_a_batch_that_cannot_be_hashed_gets_a_copy():
    class Closed(dict):
        def items(self):
            raise NotImplementedError

    loader = WinTorchDL(Buffered(), 8, collate_fn=lambda items: Closed(count=len(items)))
    assert [batch["count"] for batch in loader] == [8, 8, 5]
    assert loader.dataset.copies == 3


@pytest.mark.parametrize("kind", BUFFERED)
def test_a_stream_goes_on_from_between_two_copies(kind):
    set_seed(0)
    train(islice(batches := iter(loader := BUFFERED[kind]()), 6))
    state = stored(loader.state_dict())
    assert state["version"] == 2 and all(part["steps"] for part in state["epoch"]["streams"])
    expected = train(batches)
    for _ in range(2):  # the second state is saved by a loader that was itself restored
        set_seed(1)
        (restored := BUFFERED[kind]()).load_state_dict(state)
        assert_same(train(islice(batches := iter(restored), 1)), expected[:1])
        state, expected = stored(restored.state_dict()), expected[1:]
        assert_same(train(batches), expected)


def test_a_loader_that_cuts_its_own_batches_goes_on_from_the_latest():
    train(islice(batches := iter(loader := Twice(Buffered(), 8, indexed=False)), 2))
    (restored := Twice(Buffered(), 8, indexed=False)).load_state_dict(loader.state_dict())
    expected = train(batches)
    assert_same(train(restored), expected)


@pytest.mark.parametrize("kind", ["here", "fastai"])
def test_a_save_after_ctrl_c_in_the_middle_of_a_batch_loses_no_item(kind):
    loader, seen = BUFFERED[kind](interrupted_at=13), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(loader)
    assert len(seen) == 3 and loader.dataset.read - len(loader.dataset.buffer) == 7
    (restored := BUFFERED[kind]()).load_state_dict(stored(loader.state_dict()))
    assert sorted(torch.cat([*seen, *restored])[:, 1].tolist()) == list(range(21))


@pytest.mark.parametrize("kind", ["here", "fastai", "workers"])
def test_a_stream_that_does_not_repeat_itself_from_its_state_is_loud(kind):
    list(islice(iter(loader := BUFFERED[kind](seeded=False)), 4))
    (restored := BUFFERED[kind](seeded=False)).load_state_dict(loader.state_dict())
    with pytest.warns(WorkerWarning, match="other batches from its state"):
        list(restored)


@pytest.mark.program
def test_a_fit_that_is_killed_in_mid_epoch_sees_the_same_batches(tmp_path):
    def run(*arguments):
        return run_python(SCRIPTS / "resume_fastai.py", *arguments, cwd=tmp_path, check=False)

    killed = run("kill")
    assert killed.returncode and (tmp_path / "checkpoint.pt").exists(), killed.stderr
    assert (resumed := run("resume")).returncode == 0, resumed.stderr
    whole, before, after = (
        list(map(json.loads, (tmp_path / f"{name}.log").read_text().splitlines()))
        for name in ("whole", "kill", "resume")
    )
    assert len(whole) == 3 * (10 + 2) and len(before) == 12 + 4 and before + after == whole


@pytest.mark.parametrize("in_mid_epoch", [True, False])
@pytest.mark.parametrize("seeded_alike", [True, False])
def test_ranks_that_all_load_rank_0s_state_draw_alike_only_if_they_did(seeded_alike, in_mid_epoch, monkeypatch):
    def run(rank, state=None):
        monkeypatch.setenv("RANK", str(rank))
        set_seed(seed := 5 if seeded_alike else 5 + rank)
        loader = WinTorchDL(range(64), 8, shuffle=True, generator=torch.Generator().manual_seed(seed))
        loader.load_state_dict(state or {})
        batches = list(islice(loader, 2 if in_mid_epoch else None))
        return loader.state_dict(), values(batches), random.random(), np.random.rand(), float(torch.rand(()))

    state = run(0)[0]
    first, second = run(0, state)[1:], run(1, state)[1:]
    assert [ours == theirs for ours, theirs in zip(first, second)] == [seeded_alike] * 4
