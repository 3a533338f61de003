"""`@cached`. A function tells that it ran by printing, since a counter would be part of its key."""

import argparse
import cProfile
import dataclasses
import glob
import hashlib
import operator
import os
import pickle
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import torch
from support import STRATEGIES, Items, assert_same, run_python, started, values

from winloaders import WinTorchDL, cached, cli, per_worker
from winloaders.cache import cached as caching
from winloaders.cache.store import Store
from winloaders.errors import WorkerWarning

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Comparing all that")


@pytest.fixture
def ran(capsys):
    """How many calls have run since the last look."""
    caching._tallies.clear()
    return lambda: capsys.readouterr().out.count("ran")


def hidden():
    """A setting that no key has, and that reaches every worker: this reads the environment behind Python's back."""
    return float(os.environ._data[os.environ.encodekey("HIDDEN")])


@pytest.fixture
def hide(monkeypatch):
    return lambda number: monkeypatch.setenv("HIDDEN", str(number))


@cached
def at_the_top_of_a_module(index):
    print("ran")
    return 3 * index


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_workers_share_the_results(strategy, witness, ran):
    @dataclasses.dataclass
    class Scan:
        pixels: torch.Tensor

    @cached
    def read(index):
        print("ran")
        return Scan(torch.tensor(index * factor))

    def make(index):
        assert type(scan := read(index)) is Scan
        return witness(scan.pixels + at_the_top_of_a_module(index))

    loader = WinTorchDL(Items(make, 40), 4, strategy=strategy, num_workers=2)
    for factor in 2, 5:
        assert values(started(loader)) == list(range(0, 40 * (factor + 3), factor + 3)) and ran()
        witness.confirm(strategy)
        assert [int(read(index).pixels) for index in range(40)] == list(range(0, 40 * factor, factor))
        assert ran() <= caching.FIRST_HITS
    assert list(map(at_the_top_of_a_module, range(40))) == list(range(0, 120, 3))
    assert Store().usage()[0] == 3 * 40


SCRIPT = """
import sys, settings
from winloaders import cached
NAMES = {"rose", "iris", "tulip"}
class Scale:
    by = 2
    def __call__(self, x): return x * self.by * settings.FACTOR
@cached(check=False)
def read(name):
    print("ran", end=" ")
    return Scale()(len(open(name).read())) + len(NAMES)
print(read("text"), "fastai" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.core
def test_results_survive_a_restart_until_code_or_a_setting_changes(tmp_path):
    (tmp_path / "text").write_text("1234")

    def run(script, factor):
        (tmp_path / "settings.py").write_text(f"FACTOR = {factor}")
        (tmp_path / "script.py").write_text(script)
        return run_python("-B", "script.py", cwd=tmp_path).stdout.strip()

    assert [run(SCRIPT, 1), run(f"\n\n{SCRIPT}", 1)] == ["ran 11 False", "11 False"]
    assert [run(SCRIPT, 10), run(SCRIPT.replace("x * self", "x + self"), 10)] == ["ran 83 False", "ran 27 False"]


def test_whatever_it_reads_is_part_of_the_key(ran):
    class Reader:
        def __init__(self):
            self.table, self.weights, self.lock = np.zeros(3), torch.zeros(3), threading.Lock()
            self.frame, self.options = pd.DataFrame({"name": ["a"], "y": [0]}), {"add": [0]}
            self.me, self.native = self, per_worker(lambda: hashlib.md5())

        @cached(check=False)
        def read(self, index, extra=0):
            print("ran")
            return self.table[index] + int(self.weights[index]) + self.frame.y[0] + self.options["add"][0] + extra

    reader = Reader()
    changes = [(reader.table, 1), (reader.weights, 1), (reader.frame.loc, (0, "y")), (reader.options["add"], 0)]
    for total, (holder, key) in enumerate(changes, 1):
        holder[key] = 1
        assert (reader.read(1), reader.read(1), ran()) == (total, total, 1)
    assert (reader.read(1, extra=1), reader.read(1, extra=1.5), reader.read(0), ran()) == (5, 5.5, 2, 3)


@pytest.mark.parametrize("how", ["argument", "value", "joined", "listed", "nested", "relative", "local", "returned"])
def test_a_changed_file_is_noticed(how, tmp_path, ran, monkeypatch):
    (folder := tmp_path / "data").mkdir()
    (file := folder / "1.bin").write_bytes(b"a")
    monkeypatch.chdir(folder)
    inner = cached(lambda path: Path(path).read_bytes())

    one_byte = {"size": 1, "dtype": torch.uint8}

    def natively(path):
        return bytes(torch.from_file(str(path), **one_byte).numpy())

    function, argument = {
        "argument": (natively, str(file)),
        "value": (lambda _: natively(file), 1),
        "joined": (lambda number: (folder / f"{number}.bin").read_bytes(), 1),
        "listed": (lambda _: natively(max(os.scandir(folder), key=str).path), 1),
        "nested": (lambda number: inner(folder / f"{number}.bin"), 1),
        "relative": (natively, "1.bin"),
        "local": (lambda number: natively(f"{folder}/{number}.bin"), 1),
        "returned": (lambda n: torch.from_file(os.path.join(folder, f"{n}.bin"), **one_byte).numpy().tobytes(), 1),
    }[how]
    inner(file)
    read = cached(lambda argument: print("ran") or function(argument), check=False)
    assert (read(argument), read(argument), ran()) == (b"a", b"a", 1)
    if how == "relative":
        monkeypatch.chdir(tmp_path)
    {"listed": folder / "2.bin", "relative": tmp_path / "1.bin"}.get(how, file).write_bytes(b"b")
    assert (read(argument), read(argument), ran()) == (b"b", b"b", 1)


OWN = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: np.random.rand(),
        lambda: torch.rand(1),
        lambda: OWN.random(),
        lambda: np.random.default_rng().random(),
        lambda: os.urandom(8),
    ],
)
def test_a_function_that_draws_gets_an_error(draw):
    with ThreadPoolExecutor(1) as thread:
        for call in cached(draw), lambda: thread.submit(cached(draw)).result():
            with pytest.raises(ValueError, match="draws random numbers"):
                call()
    assert Store().usage()[0] == 0


def test_a_generator_seeded_from_the_arguments_is_no_draw():
    noise = cached(lambda seed: torch.from_numpy(np.random.default_rng(seed).random(5)))
    assert_same(noise(1), noise(1))
    assert Store().usage()[0] == 1


def test_what_cant_be_cached_still_runs_and_says_why():
    calls, hasher = [], hashlib.md5()
    for function, said in [
        (lambda: calls.append(1) or 16, "changes a value or a file that it reads"),
        (lambda: hasher.digest_size, "uses a HASH.*per_worker"),
    ]:
        with pytest.warns(RuntimeWarning, match=said) as caught:
            assert [cached(function)() for _ in range(5)] == [16] * 5
        assert len(caught) == 1
    with pytest.warns(RuntimeWarning, match="doesn't survive pickling"):
        assert list(cached(lambda: (n for n in range(2)))()) == [0, 1]
    pytest.raises(ZeroDivisionError, cached(lambda: 1 / 0))
    pytest.raises(TypeError, cached, dict)
    assert Store().usage()[0] == 0


@pytest.mark.slow
def test_a_key_that_costs_more_than_the_function_is_reported():
    table = [number / 2 for number in range(50_000)]  # whole numbers are hashed at once
    look_up = cached(lambda index: table[index])
    with pytest.warns(RuntimeWarning, match="takes longer than the function"):
        assert list(map(look_up, range(8))) == table[:8]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_hidden_change_is_found_before_any_stale_hit(strategy, hide, ran):
    scaled = cached(lambda index: print("ran") or index * hidden() + 1000 * hidden())
    loader = WinTorchDL(Items(scaled, 200), 4, strategy=strategy, num_workers=2)
    hide(1)
    assert values(started(loader)) == list(range(1000, 1200))
    hide(2)
    with pytest.warns(RuntimeWarning, match="no longer gives what was stored") as said:
        assert values(loader) == list(range(2000, 2400, 2))
    assert len(said) == 1 and ran() > 200  # workers print nothing for an item that is compared
    assert values(loader) == list(range(2000, 2400, 2)) and ran() <= 4 * caching.FIRST_HITS


def test_entries_from_each_epoch_are_checked(hide):
    scaled = cached(lambda index: index * hidden())
    for scale, indices in (1, [1, 2]), (2, [3, 4, 5, 6]):
        hide(scale)
        assert values(WinTorchDL(Items(scaled), sampler=indices, num_workers=0)) == [scale * n for n in indices]
    with pytest.warns(WorkerWarning, match="no longer gives"):
        assert values(WinTorchDL(Items(scaled), sampler=range(6, 0, -1), num_workers=0)) == [12, 10, 8, 6, 4, 2]


def test_a_change_in_mid_epoch_is_found_in_time_and_is_loud(hide):
    setting = cached(lambda: hidden())
    hide(0)
    assert [setting() for _ in range(5)] == [0] * 5
    hide(1)
    with pytest.warns(WorkerWarning, match="may be stale"):
        assert [setting() for _ in range(caching.RECHECK)][-2:] == [1] * 2


def test_the_last_bits_of_floats_may_vary_and_more_may_not(hide):
    noisy = cached(lambda: {"x": [torch.ones(3) * 1e-9 * hidden()], "name": "a"})
    hide(1)
    first = noisy()
    hide(1.000001)
    assert_same(noisy(), first)
    caching._tallies.clear()
    hide(1.001)
    with pytest.warns(RuntimeWarning, match="no longer gives"):
        assert noisy()["x"][0][0] > 1.0005e-9


def test_a_result_that_never_repeats_isnt_cached():
    clock = cached(lambda: time.perf_counter_ns())
    with pytest.warns(RuntimeWarning, match="another result each time"):
        assert len({clock() for _ in range(5)}) == 5


def test_a_draw_that_changes_no_result_is_accepted_and_leaves_no_trace():
    steady = cached(lambda index: index if random.random() < 2 else None)
    before = random.getstate()
    assert [steady(n % 4) for n in range(8)] == [0, 1, 2, 3] * 2 and random.getstate() == before
    assert Store().usage()[0] == 4


def test_a_rare_draw_is_refused():
    rare = cached(lambda index: index * (np.random.default_rng().random() > 0.05), check=False)
    with pytest.raises(ValueError, match="draws random numbers"):
        list(map(rare, range(1, 500)))


def test_only_the_attributes_that_are_read_count(ran):
    class Config:
        size, rate = 2, 0.1

    class Data:
        def __init__(self):
            self.options, self.native, self.epoch = {"add": 1, "other": 1}, hashlib.md5(), 0

        @property
        def offset(self):
            return self.options["add"]

        @cached(check=False)
        def read(self, index, arguments):
            print("ran")
            return index * Config.size + self.offset + arguments.shift

    data, arguments = Data(), argparse.Namespace(shift=0, lr=1)
    assert (data.read(3, arguments), ran()) == (7, 1)
    Config.rate, data.epoch, data.options["other"], arguments.lr = 1, 1, 2, 2
    assert (data.read(3, arguments), ran()) == (7, 0)
    for total, change in enumerate([(Config, "size", 3), (data, "options", {"add": 2}), (arguments, "shift", 1)], 10):
        setattr(*change)
        assert (data.read(3, arguments), ran()) == (total, 1)


@pytest.mark.core
@pytest.mark.parametrize(
    "look",
    [
        lambda path: os.path.exists(path),
        lambda path: os.path.isfile(path),
        lambda path: os.access(path, os.R_OK),
        lambda path: os.path.lexists(path),
        lambda path: Path(path).is_file(),
        lambda path: bool(glob.glob(path)),
        lambda path: bool(list(Path(path).parent.glob("lab*"))),
    ],
)
def test_a_file_that_was_looked_for_counts(look, tmp_path, ran):
    before = os.stat, os.path.exists, Path.stat, sys.getprofile()
    found = cached(lambda folder: print("ran") or look(os.sep.join([folder, "label"])), check=False)
    assert (found(str(tmp_path)), found(str(tmp_path)), ran()) == (False, False, 1)
    (tmp_path / "label").touch()
    assert found(str(tmp_path)) and all(
        map(operator.is_, before, (os.stat, os.path.exists, Path.stat, sys.getprofile()))
    )


def test_each_project_keeps_its_own_results_of_a_relative_path(tmp_path, monkeypatch, ran):
    read = cached(lambda number: print("ran") or Path(f"{number}.txt").read_text(), check=False)
    for project in "ab":
        (tmp_path / project).mkdir()
        (tmp_path / project / "0.txt").write_text(project)
    for project in "abab":
        monkeypatch.chdir(tmp_path / project)
        assert read(0) == project
    assert ran() == 2


def test_a_profiler_goes_on_after_a_miss():
    with cProfile.Profile() as profile:
        cached(lambda: 1)()
        ascii("after")
    assert any("ascii" in str(entry.code) for entry in profile.getstats())


def test_more_results_than_the_store_holds_still_get_hits(monkeypatch, ran):
    monkeypatch.setenv("WINLOADERS_CACHE_GB", "0.001")
    large = cached(lambda index: print("ran") or np.full(10_000, index), check=False)
    with pytest.warns(RuntimeWarning, match="reached its limit"):
        runs = [([large(index)[0] for index in range(30)] == list(range(30))) * ran() for epoch in range(3)]
    assert runs == [30, 18, 18]


def test_the_command_lists_each_function_and_clears_one(capsys):
    def other(index):
        return index

    list(map(at_the_top_of_a_module, range(3))), cached(other)(1)
    assert cli.main(["cache"]) == 0 and "at_the_top_of_a_module: 3 entries" in capsys.readouterr().out
    assert cli.main(["cache", "--clear", "--function", "missing"]) == 1 and ".other" in capsys.readouterr().err
    assert cli.main(["cache", "--clear", "--function", "at_the_top_of_a_module"]) == 0
    assert Store().usage()[0] == 1 and len(Store().groups()) == 1
    assert cli.main(["cache", "--clear"]) == 0 and not Store().folder.exists()


def test_changing_a_result_doesnt_change_the_next():
    ones = cached(lambda: (np.ones(10_000), torch.ones(10_000)))
    for _ in range(3):
        for part in ones():
            part += 1
            assert part.sum() == 20_000


def test_pickle_keeps_it_cached_and_an_export_has_the_plain_function(ran):
    double = cached(lambda x: print("ran") or 2 * x, check=False)
    assert (double(4), pickle.loads(pickle.dumps(double))(4), ran()) == (8, 8, 1)
    assert pickle.loads(pickle.dumps(at_the_top_of_a_module)) is at_the_top_of_a_module
    assert b"winloaders" not in cloudpickle.dumps(double) and pickle.loads(cloudpickle.dumps(double))(4) == 8
