"""The loop, the sampler and the items share state, and the program computes what it does with stock loaders."""

import argparse
import ctypes
import gc
import logging
import os
import random
import time
import types
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from support import PROCESSES, WORKERS, Items, linux_only, started, values
from torch.utils.data import DataLoader, Subset

import winloaders
from winloaders import WinTorchDL, WorkerError, WorkerFallbackWarning
from winloaders.core.workers import supervisor, transport


def in_place_of_zero(strategy, data, size=8, **keywords):
    return started(WinTorchDL.from_dl(DataLoader(data, size, **keywords), strategy=strategy))


def counted(strategy, data, size=8, **keywords):
    return started(WinTorchDL(data, size, strategy=strategy, num_workers=2, **keywords))


def stock(strategy, data, size=8, **keywords):
    return DataLoader(data, size, **keywords)


def frame():
    table = pd.DataFrame({"file": list(map(str, range(128))), "label": 0})
    return table, lambda index: int(table.label[index])


def large_array():
    targets = np.zeros((40_000, 400), np.float32)
    return targets, lambda index: int(targets[index, 1])


def transforms():
    steps = torch.nn.Sequential(torch.nn.Threshold(1000, 0), torch.nn.Identity())
    return steps, lambda index: int(steps(torch.tensor(float(index))))


def flags():
    done = bytearray(128)
    return done, lambda index: done[index]


def cache():
    entries = {}
    return entries, lambda index: entries.setdefault(index, index)


EDITS = {
    "a cell of a table": (frame, lambda table: table.loc.__setitem__((70, "label"), 5)),
    "a column of a table": (frame, lambda table: table.__setitem__("label", table.label + 1)),
    "a row of a large array": (large_array, lambda targets: targets.__setitem__((70, 1), 5)),
    "a library's transform": (transforms, lambda steps: setattr(steps[0], "value", 3)),
    "a library's list of transforms": (transforms, lambda steps: steps.__delitem__(0)),
    "a bytearray": (flags, lambda flags: flags.__setitem__(70, 1)),
    "an entry that the dataset's cache lacks": (cache, lambda entries: entries.update({70: -1})),
}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.parametrize("what", EDITS)
def test_the_next_batch_shows_what_the_loop_wrote(what, strategy, witness):
    def run(make_loader):
        build, edit = EDITS[what]
        holder, read = build()
        loader, seen = make_loader(strategy, Subset(Items(lambda i: witness(read(i)), 128), range(7, 127))), []
        for step, batch in enumerate(loader):
            seen += batch.tolist()
            if step == 6:
                edit(holder)
                witness.take()
        return seen

    expected = run(stock)
    assert run(counted) == expected and witness.confirm(strategy)


@pytest.mark.core
@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.parametrize("read", [False, True])
def test_what_changes_at_every_step_only_costs_the_workers_if_items_read_it(read, strategy, witness):
    args = argparse.Namespace(step=0, scale=2, losses=[], model=torch.nn.Linear(1, 1))

    def make(index):
        return witness(index * args.scale + (args.step if read else 0))

    loader = in_place_of_zero(strategy, Items(make, 160))
    for epoch in range(2):
        witness.take()
        for step, batch in enumerate(loader):
            assert batch.tolist() == [2 * index + read * args.step for index in range(8 * step, 8 * step + 8)]
            args.step += 1
            args.losses.append(epoch)
            args.model.weight.data += 1
    witness.confirm("serial" if read else strategy)
    assert ("keeps changing" in loader.plan.reason) == read


class Collator:
    """Like a LightningModule: its pickle leaves the trainer out."""

    def __init__(self, reads):
        self.reads = reads
        self.trainer = argparse.ArgumentParser()  # any library's object
        self.trainer.step = 0

    def __getstate__(self):
        return {**vars(self), "trainer": None}

    def collate(self, items):
        late = self.reads and items[0] >= 120 and self.trainer is not None
        return torch.tensor(items) + (self.trainer.step if late else 0)


@pytest.mark.parametrize("reads", [False, True])
def test_a_changing_trainer_that_pickling_drops_only_costs_the_workers_if_it_is_read(reads, witness):
    collator = Collator(reads)
    loader = counted("spawn", Items(witness, 160), collate_fn=collator.collate)
    for step, batch in enumerate(loader):
        assert batch.tolist() == [index + step * (reads and step >= 15) for index in range(8 * step, 8 * step + 8)]
        collator.trainer.step += 1
    assert loader.plan.strategy == ("serial" if reads else "spawn")
    witness.confirm("spawn")


def test_fallback_false_forbids_a_quiet_fallback_too():
    state = types.SimpleNamespace(step=0)
    with pytest.raises(WorkerError, match="state.*keeps changing"):
        for _ in counted(PROCESSES[0], Items(lambda index: state.step, 160), fallback=False):
            state.step += 1


@pytest.mark.parametrize("strategy", WORKERS)
def test_the_loop_rewrites_a_file_that_a_worker_has_read(strategy, tmp_path, witness):
    for index in range(96):
        (tmp_path / f"{index}.txt").write_text("0")
    seen, data = [], Items(lambda index: witness(int((tmp_path / f"{index}.txt").read_text())), 96)
    for step, batch in enumerate(in_place_of_zero(strategy, data)):
        seen += batch.tolist()
        if step == 6:
            time.sleep(0.3)
            (tmp_path / "58.txt").write_text("17")
    assert seen == [17 * (index == 58) for index in range(96)]
    witness.confirm(strategy)


class Hardest:
    def __init__(self):
        self.loss, self.drawn = np.arange(64.0), 0

    def __iter__(self):
        for _ in range(12):
            self.drawn += 1
            yield from np.argsort(-self.loss, kind="stable")[:8].tolist()


@pytest.mark.core
@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("collate", [None, lambda items: torch.tensor(items)], ids=["torch's", "own"])
def test_a_sampler_that_follows_the_loop_is_asked_in_step(collate, strategy, witness):
    def run(make_loader):
        sampler, seen = Hardest(), []
        for batch in make_loader(strategy, Items(witness), sampler=sampler, collate_fn=collate):
            sampler.loss[batch.numpy()] /= 3
            seen.append((sampler.drawn, batch.tolist()))
        return seen

    assert run(stock) == run(in_place_of_zero)
    witness.confirm(strategy)


def test_the_loop_edits_the_list_that_is_the_sampler():
    order, seen = list(range(64)), []
    for step, batch in enumerate(in_place_of_zero(PROCESSES[0], Items(abs), sampler=order)):
        seen += batch.tolist()
        if step == 4:
            order[41] = 0
    assert seen == order


@pytest.fixture
def under_run():
    from winloaders.run.enable import turn_on
    from winloaders.run.patching import Switch

    yield lambda: turn_on(Switch({}, "replace zero"), torch_loaders=True)
    winloaders.disable()


@linux_only
@pytest.mark.parametrize("persistent", [False, True])
def test_a_written_count_keeps_the_sampler_as_far_ahead_as_torch_does(persistent, under_run):
    class Episodes:
        drawn = 0

        def __len__(self):
            return 12

        def __iter__(self):
            self.first = int(torch.randint(64, ()))
            return map(self.draw, range(12))

        def draw(self, _):
            self.drawn += 1
            return [self.first, *torch.randint(64, (3,)).tolist()]

    def run():
        torch.manual_seed(0)
        options = {"num_workers": 2, "persistent_workers": persistent, "multiprocessing_context": "fork"}
        loaders = [DataLoader(Items(abs), batch_sampler=Episodes(), **options) for _ in range(2)]
        steps = (pair for _ in range(2) for pair in zip(*loaders))
        return [(values(pair), loaders[0].batch_sampler.drawn, torch.rand(1).item()) for pair in steps]

    expected = run()
    under_run()
    assert run() == expected


class Longest:
    longest = 0

    def __call__(self, index):
        self.longest = max(self.longest, index % 50)
        return index


class Latest:
    def __call__(self, index):
        self.index = index
        return index


WRITERS = [
    "a late entry",
    "a shared value",
    "a library's object",
    "a transform's maximum",
    "a transform's latest index",
]


def writers():
    log, scaler = [], StandardScaler()
    longest, latest, shared = Longest(), Latest(), ctypes.c_int()
    return {
        "a late entry": (lambda index: index % 70 == 69 and log.append(index), lambda: log),
        "a shared value": (lambda index: setattr(shared, "value", shared.value + 1), lambda: shared.value),
        "a library's object": (lambda index: scaler.partial_fit([[index]]), lambda: scaler.mean_.tolist()),
        "a transform's maximum": (longest, lambda: longest.longest),
        "a transform's latest index": (latest, lambda: latest.index),
    }


@pytest.mark.slow
@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.parametrize("what", WRITERS)
def test_in_place_of_zero_the_program_reads_back_what_items_wrote(what, strategy):
    def run(make_loader):
        write, read = writers()[what]
        return [list(read()) if type(read()) is list else read() for _ in make_loader(strategy, data(write))]

    def data(write):
        return Items(lambda index: (write(index), index)[1], 160)

    assert run(in_place_of_zero) == run(stock)


@pytest.mark.parametrize("strategy", WORKERS)
def test_in_place_of_zero_a_transforms_latest_draw_keeps_the_workers(strategy, witness):
    class Rotate:
        def __call__(self, index):
            self.angle = random.random()
            return witness(index + self.angle)

    loader = in_place_of_zero(strategy, Items(Rotate(), 160))
    assert list(map(int, values(loader))) == list(range(160)) and loader.plan.strategy == strategy
    witness.confirm(strategy)


@pytest.mark.parametrize("strategy", PROCESSES)
def test_in_place_of_zero_an_items_output_comes_in_its_place(strategy, capsys):
    def make(index):
        if index % 50 == 49:
            print("odd item", index, end=";")
        return index

    def run(make_loader):
        for batch in make_loader(strategy, Items(make, 160)):
            print(batch[0].item())
        return capsys.readouterr().out

    assert run(in_place_of_zero) == run(stock)


@pytest.mark.core
@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("first", [0, 50])
@pytest.mark.parametrize("make_loader", [counted, in_place_of_zero])
def test_items_that_write_files_are_made_once(make_loader, first, strategy, tmp_path, witness):
    def make(index):
        if index >= first:
            with open(tmp_path / f"{index}.log", "a") as file:
                file.write("x")
        return witness(index)

    loader = make_loader(strategy, Items(make, 128))
    assert values(loader) == values(loader) == list(range(128))
    assert [(tmp_path / f"{index}.log").read_text() for index in range(first, 128)] == ["xx"] * (128 - first)
    if make_loader is counted:
        witness.confirm(strategy)


def test_in_place_of_zero_a_log_file_gets_only_the_items_that_were_asked_for(tmp_path):
    logger = logging.getLogger("items")
    logger.addHandler(handler := logging.FileHandler(tmp_path / "log"))
    try:
        loader = in_place_of_zero(PROCESSES[0], Items(lambda index: logger.warning("%d", index) or index, 160))
        list(zip(range(10), loader))
    finally:
        logger.removeHandler(handler)
        handler.close()
    assert (tmp_path / "log").read_text().split() == list(map(str, range(80)))


@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_temporary_file_costs_neither_the_workers_nor_the_check(strategy, tmp_path, witness):
    def make(index):
        (file := tmp_path / f"{os.getpid()}.tmp").write_text("converted")
        file.unlink()
        return witness(index)

    loader = in_place_of_zero(strategy, Items(make))
    assert values(loader) == list(range(64)) and witness.confirm(strategy)
    assert not loader._planner.findings.writes_files


@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.parametrize("kind", ["array", "cache"])
def test_a_write_that_the_same_seed_repeats_is_found(kind, strategy):
    def run(strategy):
        random.seed(0)
        pixels, crops = np.zeros((64, 50)), {}

        def erase(index):
            pixels[index, random.randrange(50)] = 1
            return pixels[index].sum()

        make = erase if kind == "array" else lambda index: crops.setdefault(index, random.random())
        loader = counted(strategy, Items(make))
        return values(loader) + values(loader)

    with pytest.warns(WorkerFallbackWarning, match="pixels|crops"):
        assert run(strategy) == run("serial")


@pytest.mark.core
@pytest.mark.parametrize("strategy", ["serial", *WORKERS])
def test_seeds_follow_the_programs_own_seeding(strategy):
    def noisy(own):
        return counted(strategy, Items(lambda index: torch.tensor([np.random.rand(), own.random()]), 32))

    def parts(loader):
        return torch.cat(list(loader)).T.tolist()

    images, masks, python = noisy(random.Random(4)), noisy(random.Random(4)), random.getstate()
    epochs = []
    for seed in 0, 0, 1:
        np.random.seed(seed)
        epochs.append(parts(images))
        from_numpy, from_own = parts(masks)
        assert from_own == epochs[-1][1] and from_numpy != epochs[-1][0]
    assert epochs[0][0] == epochs[1][0] != epochs[2][0] and epochs[0][1] != epochs[1][1]
    assert random.getstate() == python


@pytest.mark.parametrize("stop", [3, None], ids=["mid-epoch", "between epochs"])
def test_a_state_holds_the_pipelines_own_generators(stop):
    def make():
        own = np.random.default_rng()
        data = Items(lambda index: index + own.random() + random.random(), 32)
        return WinTorchDL(data, 4, shuffle=True, strategy="threads", num_workers=2, persistent_workers=True)

    batches = iter(loader := make())
    list(zip(range(stop), batches) if stop else batches)
    state = loader.state_dict()
    expected = values(batches if stop else loader) + values(loader)
    (restored := make()).load_state_dict(state)
    assert values(restored) + values(restored) == expected


@pytest.mark.core
@pytest.mark.parametrize("strategy", WORKERS)
def test_a_batch_and_the_datas_tensors_can_be_resized(strategy):
    stored = torch.ones(64, 40_000)
    for batch in counted(strategy, Items(lambda index: stored[index] * index)):
        first = batch[:, 0].tolist()
        assert batch.resize_(9, 40_000)[:8, 0].tolist() == first
    assert stored.resize_(65, 40_000)[:64].eq(1).all()


@pytest.mark.parametrize("mps", [False, True])
def test_a_dropped_batchs_memory_is_used_again_unless_a_copy_may_be_reading_it(mps, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    table, outbox, inbox = transport.ReplyTable(), transport.Outbox(), transport.Inbox()

    def received(value):
        return inbox.unpack(*outbox.pack(torch.full((2**19,), value), table), table)

    view, storage = received(1.0)[5:], received(2.0).untyped_storage()
    dropped = weakref.ref(received(3.0).untyped_storage())
    assert (received(4.0).untyped_storage() is dropped()) != mps
    assert view.eq(1).all() and torch.empty(0).set_(storage).eq(2).all()


@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_timeout_covers_the_first_item(strategy):
    loader = counted(strategy, Items(lambda index: time.sleep(60 * (index == 0)) or index), timeout=1)
    with pytest.raises(WorkerError, match="item 0"):
        list(loader)


@pytest.mark.slow
def test_a_stall_in_the_main_process_is_reported(monkeypatch):
    def stuck_on_the_share(index):
        time.sleep(2 * (index == 0 and not caught))
        return index

    monkeypatch.setattr(supervisor, "STALL_SECONDS", 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert values(WinTorchDL(Items(stuck_on_the_share), 8, strategy="threads")) == list(range(64))
    assert "item 0" in str(caught[0].message) and "stuck_on_the_share" in str(caught[0].message)


@linux_only
def test_a_dropped_dataset_is_freed_without_the_collector(witness):
    gc.disable()
    try:
        dropped = weakref.ref(data := Items(witness))
        assert values(WinTorchDL(data, 4, strategy="fork", num_workers=2)) and witness.confirm("fork")
        del data
        assert dropped() is None
    finally:
        gc.enable()


@pytest.mark.fastai
def test_a_setting_on_a_librarys_class_reaches_spawned_workers(files, monkeypatch, witness):
    from fastai.vision.core import PILImage

    monkeypatch.setitem(PILImage._open_args, "mode", "L")
    steps = [PILImage.create, lambda image: witness(len(image.getbands()))]
    loader = started(winloaders.WinDL(files, bs=4, after_item=steps, strategy="spawn", num_workers=2))
    assert values(loader) == [1] * len(files) and witness.confirm("spawn")
