"""Who makes a batch makes no difference, and stock fastai is the reference."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from fastai.callback.data import PartialDL, WeightedDL
from fastai.data.core import TfmdDL
from fastai.data.load import DataLoader, SkipItemException
from fastai.learner import Learner
from fastai.torch_core import TensorBase, set_seed
from fastai.vision.all import ImageDataLoaders, Normalize, RandomResizedCrop, Resize, aug_transforms, parent_label
from fasttransform import Transform
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PROCESSES, STRATEGIES, WORKERS, Items, assert_same, started, values
from torch import nn

from winloaders import WinDataLoaders, WinDL, WinImageDataLoaders
from winloaders.core.job.seeding import GLOBAL_GENERATORS, get_state

pytestmark = pytest.mark.fastai


def epochs(dl, count=2):
    return [list(dl) for _ in range(count)]


@pytest.mark.slow
@pytest.mark.core
def test_every_strategy_and_count_gives_the_same_batches_and_losses(files, witness):
    def run(strategy, count):
        set_seed(7)
        transforms = {"item_tfms": [RandomResizedCrop(32), witness], "batch_tfms": [*aug_transforms(), Normalize()]}
        dls = WinImageDataLoaders.from_path_func(
            ".", files, parent_label, bs=6, strategy=strategy, num_workers=count, device="cpu", **transforms
        )
        batches = epochs(started(dls).train, 3)
        model = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(3 * 32 * 32, dls.c))
        learn = Learner(dls, model)
        with learn.no_bar(), learn.no_logging():
            learn.fit(1)
        witness.confirm(strategy)
        return batches, [loss.item() for loss in learn.recorder.losses]

    reference = run("serial", 0)
    assert not torch.equal(reference[0][0][0][0], reference[0][1][0][0])
    for strategy, count in itertools.product(WORKERS, (1, 2, 3)):
        assert_same(run(strategy, count), reference)


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_without_random_transforms_the_batches_are_stock_fastais(strategy, files, witness, one_thread):
    def run(factory, **options):
        set_seed(3)
        dls = factory.from_path_func(
            ".", files, parent_label, bs=8, item_tfms=[Resize(24, "squish"), witness], **options
        )
        return [epochs(loader) for loader in (started(dls) if "strategy" in options else dls).loaders]

    assert_same(run(WinImageDataLoaders, strategy=strategy, num_workers=2), run(ImageDataLoaders, num_workers=0))
    witness.confirm(strategy)


class Augmenter:
    shared = np.random.RandomState()

    def __init__(self):
        self.held = {"numpy": np.random.default_rng(0), "python": [random.Random(1)], "torch": torch.Generator()}
        self.shared.seed(2)  # equal states would give equal draws
        MODULE_LEVEL.bit_generator.state = np.random.default_rng(3).bit_generator.state
        self.choice = random.choice

    def __call__(self, index):
        own = [self.held["numpy"].random(), self.held["python"][0].random(), self.shared.rand(), MODULE_LEVEL.random()]
        draws = [
            random.random(),
            self.choice(range(10**9)),
            np.random.rand(),
            torch.rand(1, dtype=torch.float64).item(),
        ]
        held = torch.rand(1, dtype=torch.float64, generator=self.held["torch"]).item()
        return torch.tensor([index, *own, *draws, held], dtype=torch.float64)


MODULE_LEVEL = np.random.default_rng(1)


@pytest.mark.core
def test_every_generator_is_seeded_for_each_item(witness):
    def run(strategy):
        set_seed(0)
        dl = WinDL(range(40), bs=4, shuffle=True, after_item=[Augmenter(), witness], strategy=strategy, num_workers=2)
        rows = [torch.cat(epoch) for epoch in epochs(started(dl))]
        witness.confirm(strategy)
        return rows, list(map(get_state, GLOBAL_GENERATORS))

    reference, streams = run("serial")
    assert all(sorted(rows[:, 0].tolist()) == list(range(40)) for rows in reference)
    assert torch.cat(reference)[:, 1:].unique().numel() == 80 * 9
    for strategy in WORKERS:
        rows, after = run(strategy)
        assert_same(rows, reference)
        assert after == streams


def test_an_item_that_is_sampled_twice_is_augmented_twice():
    dl = WinDL(Items(lambda _: random.random()), bs=4, get_idxs=lambda: [0] * 8, strategy="serial")
    assert len(set(values(dl))) == 8


@pytest.mark.slow
@settings(max_examples=80)
@given(
    length=st.integers(0, 70),
    bs=st.none() | st.integers(1, 24),
    drop_last=st.booleans(),
    shuffle=st.booleans(),
    skipped=st.frozensets(st.integers(0, 70), max_size=6),
    stop=st.none() | st.integers(0, 200),
    strategy=st.sampled_from(STRATEGIES),
    count=st.integers(1, 3),
)
def test_any_shape_of_epoch_agrees_with_stock(length, bs, drop_last, shuffle, skipped, stop, strategy, count):
    def make(index):
        if index in skipped:
            raise SkipItemException
        if index == stop:
            raise StopIteration
        return torch.tensor([index, -index])

    stock = TfmdDL(Items(make, length), bs=bs, shuffle=shuffle, drop_last=drop_last and bool(bs), num_workers=0)
    ours = started(WinDL.from_dl(stock, strategy=strategy, num_workers=count))
    assert_same(epochs(ours), epochs(stock))
    assert ours.plan.strategy == strategy


class Hooked(TfmdDL):
    def create_item(self, index):
        return 10 * super().create_item(index)

    def create_batch(self, items):
        return super().create_batch(items[::-1])

    def __iter__(self):
        for batch in super().__iter__():
            yield batch + 1


class Uneven(TfmdDL):
    def chunkify(self, items):
        return (list(group) for _, group in itertools.groupby(items, key=lambda item: item // 7))


LOADERS = {
    "base": lambda data: DataLoader(data, bs=5, shuffle=True),
    "weighted": lambda data: WeightedDL(data, bs=5, wgts=range(64), shuffle=True, num_workers=0),
    "partial": lambda data: PartialDL(data, bs=5, partial_n=40, num_workers=0),
    "subclass": lambda data: Hooked(data, bs=5, shuffle=True, num_workers=0),
    "chunkify": lambda data: Uneven(data, bs=5, num_workers=0),
    "before_batch": lambda data: TfmdDL(
        data, bs=20, before_batch=lambda items: sorted(items), shuffle=True, num_workers=0
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("kind", LOADERS)
def test_conversion_keeps_a_loaders_behaviour(kind, strategy, witness):
    stock = LOADERS[kind](Items(witness))
    ours = started(WinDL.from_dl(stock, strategy=strategy, num_workers=2))
    assert isinstance(ours, type(stock)) and type(ours.new()) is type(ours) is type(copy.copy(ours))
    set_seed(1)
    expected = epochs(stock)
    set_seed(1)
    assert_same(epochs(ours), expected)
    witness.confirm(strategy)


class Streaming(TfmdDL):
    def create_batches(self, samples):
        yield from (torch.tensor([sample]) for sample in samples)


@pytest.mark.parametrize(
    "stock", [DataLoader({*range(9)}, bs=2), Streaming(range(9), num_workers=0)], ids=["set", "own"]
)
def test_a_loader_that_cant_be_split_says_so(stock):
    ours = WinDL.from_dl(stock, strategy="spawn")
    assert values(ours) == list(range(9))
    assert ours.plan.strategy == "serial" and "can't be split" in ours.plan.reason


@pytest.mark.parametrize("strategy", WORKERS)
def test_wif_runs_in_each_worker(strategy, witness):
    started(WinDL(Items(abs), wif=lambda: witness(None), strategy=strategy, num_workers=2))
    assert len(witness.take() - {witness.main}) == 2


@pytest.mark.slow
@pytest.mark.core
def test_the_same_processes_serve_every_epoch_and_see_each_change(files, witness):
    dls = WinImageDataLoaders.from_path_func(
        ".", files, parent_label, bs=4, valid_pct=0.5, item_tfms=[Resize(16), witness], strategy="spawn", num_workers=2
    )
    started(dls)

    def shapes():
        found = {tuple(images.shape) for loader in dls.loaders for images, _ in loader}
        workers.update(witness.confirm("spawn"))
        return found

    workers = set()
    assert shapes() == {(4, 3, 16, 16)}
    dls.train.after_item.resize.size = (20, 20)
    assert shapes() == {(4, 3, 20, 20)}
    dls.train.bs = dls.valid.bs = 6
    assert shapes() == {(6, 3, 20, 20)}
    dls.add_tfms([Transform(lambda x: x[:1] if x.ndim == 3 else x, order=99)], "after_item")
    assert shapes() == {(6, 1, 20, 20)}
    assert len(workers) == 2


@pytest.mark.core
@pytest.mark.parametrize("strategy", WORKERS)
def test_the_users_classes_come_back_as_themselves_and_unchanged(strategy, witness):
    class TensorWave(TensorBase):
        def louder(self):
            return self * gain

    class Pair(tuple): ...

    gain = 2
    before = dict(vars(TensorWave))
    data = Items(lambda index: Pair([TensorWave([witness(index)] * 5000, rate=8000), index]))
    batches = list(started(WinDL(data, bs=4, strategy=strategy, num_workers=2)))
    witness.confirm(strategy)
    gain = 3
    assert all(type(batch) is Pair and type(batch[0]) is TensorWave and batch[0].rate == 8000 for batch in batches)
    assert values(batch[0].louder()[:, -1] for batch in batches) == list(range(0, 192, 3))  # and none was overwritten
    assert dict(vars(TensorWave)) == before


@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_change_in_place_to_a_long_list_or_a_large_array_is_seen(strategy, witness):
    names, table = list(range(300)), np.zeros((300, 1000))
    data = Items(lambda index: witness(names[index] + table[index, 500]), 300)
    dls = started(WinDataLoaders(TfmdDL(data, bs=10), strategy=strategy, num_workers=2))
    assert values(dls.train) == list(range(300))
    names[200], table[250, 500] = 0, -250
    assert values(dls.train) == [0 if index in (200, 250) else index for index in range(300)]
    witness.confirm(strategy)


def test_a_loaders_own_sample_that_tells_the_dataset_its_scale():
    class Scaling(Items):
        scale = 1

        def __getitem__(self, index):
            return index * self.scale

    class Sampling(TfmdDL):
        def sample(self):
            for index in range(64):
                self.dataset.scale = 1 + index // 24
                yield index

    loader = started(WinDL.from_dl(Sampling(Scaling(None, 64), 8), strategy="spawn", num_workers=2))
    assert values(loader) == [index * (1 + index // 24) for index in range(64)]
