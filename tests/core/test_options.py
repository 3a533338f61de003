"""Options, the environment and the planner's table."""

import logging
import time

import pytest
from fastai.data.core import TfmdDL
from support import Items, values

from winloaders import AutoWorkersCallback, WinDataLoaders, WinDL, WinImageDataLoaders, WinTorchDL
from winloaders.core.check import first_items as check
from winloaders.core.planning.causes import PROCESSES, Cause
from winloaders.core.planning.plan import Cost, plan_for
from winloaders.core.system.machine import Machine
from winloaders.options import Options

pytestmark = pytest.mark.fastai
WAYS_IN = [
    lambda **options: WinDL(range(8), **options),
    lambda **options: WinDL(range(8)).new(**options),
    lambda **options: WinDL.from_dl(TfmdDL(range(8)), **options),
    lambda **options: WinDataLoaders.from_dsets(range(8), **options),
    lambda **options: WinDataLoaders(TfmdDL(range(8)), **options),
    lambda **options: WinImageDataLoaders.from_folder("no such folder", **options),
    lambda **options: WinTorchDL(range(8), **options),
    AutoWorkersCallback,
]


@pytest.mark.parametrize(
    "name, value, valid",
    [
        ("strategy", "processes", "'auto', 'fork', 'spawn', 'threads', 'serial'"),
        ("strategy", None, "'auto'"),
        ("num_workers", -1, "positive integer"),
        ("num_workers", 1.5, "positive integer"),
        ("num_workers", "2", "positive integer"),
        ("fallback", "no", "True or False"),
        ("timeout", -1, "seconds"),
        ("timeout", float("nan"), "seconds"),
    ],
)
def test_a_wrong_value_is_refused_with_the_valid_ones(name, value, valid):
    for make in WAYS_IN:
        with pytest.raises(ValueError, match=f"{name}=.*{valid}"):
            make(**{name: value})


def test_the_environment_replaces_only_the_defaults(monkeypatch):
    monkeypatch.setenv("WINLOADERS_STRATEGY", "threads")
    monkeypatch.setenv("WINLOADERS_NUM_WORKERS", "3")
    default, chosen = WinDL(Items(abs)).plan, WinDL(Items(abs), strategy="spawn", num_workers=1).plan
    assert (default.strategy, default.num_workers, chosen.strategy, chosen.num_workers) == ("threads", 3, "spawn", 1)
    monkeypatch.setenv("WINLOADERS_NUM_WORKERS", "many")
    with pytest.raises(ValueError, match="WINLOADERS_NUM_WORKERS='many'"):
        WinDL(Items(abs))


def test_conversion_ignores_the_source_count_and_options_survive_new():
    dl = WinDL.from_dl(TfmdDL(Items(abs), num_workers=0), strategy="threads")
    assert dl.plan.num_workers >= 1 and dl.fake_l.num_workers == 0
    assert dl.new(bs=2).plan == dl.plan and dl.new(num_workers=0).plan.strategy == "serial"


GIB = 2**30
NO_FORK, NO_PROCESSES = Cause(frozenset({"fork"}), "handle"), Cause(PROCESSES, "tensor")


@pytest.mark.parametrize(
    "options, machine, more, expected, reason",
    [
        (Options(), Machine("linux", 2, 8 * GIB), {}, ("fork", 2), "Linux"),
        (Options(), Machine("win32", 8, 32 * GIB), {}, ("spawn", 7), "Windows"),
        (Options(), Machine("darwin", 64, 99 * GIB), {}, ("spawn", 16), "macOS"),
        (Options("fork"), Machine("win32", 2, 8 * GIB), {}, ("spawn", 2), "no fork"),
        (Options(), Machine("linux", 2, 8 * GIB), {"causes": [NO_FORK]}, ("spawn", 2), "handle"),
        (Options(), Machine("linux", 2, 8 * GIB), {"causes": [NO_PROCESSES]}, ("threads", 2), "tensor"),
        (Options(), Machine("linux", 2, 8 * GIB, has_interpreter=False), {}, ("threads", 2), "frozen"),
        (Options(), Machine("linux", 2, 8 * GIB, in_worker=True), {}, ("serial", 0), "itself a worker"),
        (Options(), Machine("linux", 16, 99 * GIB, ranks=4), {}, ("fork", 4), "4 ranks"),
        (Options(), Machine("win32", 16, 2 * GIB), {}, ("spawn", 2), "memory"),
        (Options(), Machine("win32", 2, GIB // 2), {}, ("threads", 2), "memory"),
        (Options(), Machine("win32", 2, GIB // 2), {"running": 2}, ("spawn", 2), "Windows"),
        (Options(num_workers=5), Machine("win32", 2, 8 * GIB), {}, ("spawn", 5), "asked for"),
        (Options(num_workers=200), Machine("win32", 128, 999 * GIB), {}, ("spawn", 61), "Capped at 61"),
        (Options(num_workers=10**9), Machine("linux", 2, 99 * GIB), {}, ("fork", 16), "Capped at 16"),
        (Options("spawn", 0), Machine("linux", 2, 8 * GIB), {}, ("serial", 0), "num_workers=0"),
        (Options(), Machine("linux", 2, 8 * GIB), {"cost": Cost(1e-4, 100)}, ("serial", 0), "cheaper"),
        (Options(timeout=5), Machine("linux", 2, 8 * GIB), {"cost": Cost(1e-4, 100)}, ("fork", 2), "Linux"),
        (Options(), Machine("linux", 2, 8 * GIB), {"cost": Cost(0.3, 100, busy=0.1)}, ("fork", 4), "storage"),
    ],
)
def test_the_planners_table(options, machine, more, expected, reason):
    plan, _ = plan_for(options, machine, **more)
    assert (plan.strategy, plan.num_workers) == expected and reason in plan.reason


def test_auto_loads_cheap_items_serially_and_says_so_only_to_the_logger(caplog, capsys):
    dl = WinDL(Items(abs), bs=4)
    with caplog.at_level(logging.INFO, "winloaders"):
        assert values(dl) == list(range(64))
    assert dl.plan.strategy == "serial" and "cheaper to make than to move" in caplog.text
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_auto_takes_up_workers_when_later_items_are_slow(witness):
    def make(index):
        time.sleep(0.02 * (index >= 16))
        return witness(index)

    dl = WinDL(Items(make, 128), bs=4, num_workers=2)
    dl.start_workers()
    assert values(dl) == list(range(128))
    assert dl.plan.strategy != "serial" and witness.confirm(dl.plan.strategy)


@pytest.mark.parametrize("idle, doubled", [(time.perf_counter, True), (lambda: 0, False)], ids=["idle", "loaded"])
def test_items_only_wait_on_storage_if_a_core_is_idle_meanwhile(idle, doubled, monkeypatch):
    monkeypatch.setattr(check, "idle_seconds", idle)
    dl = WinTorchDL(Items(lambda index: time.sleep(0.01) or index), 4, strategy="threads")
    assert values(dl) == list(range(64)) and ("wait on storage" in dl.plan.reason) == doubled
