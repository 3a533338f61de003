"""Windows' commit limit. The figures are injected: no real Windows has run this."""

import shutil
import types
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from support import WINDOWS, Items, children, started, values

import winloaders
from winloaders import WinTorchDL, WorkerFallbackWarning
from winloaders.core.planning.plan import plan_for
from winloaders.core.system import windows
from winloaders.core.system.machine import Machine
from winloaders.core.workers import process as process_worker
from winloaders.options import Options

ALL = list(range(64))
MIB, GIB = 2**20, 2**30


@pytest.mark.parametrize(
    "asked, commit, facts, count",
    [
        (None, 6, {"commit_growth": 20 * GIB}, 11),  # a managed page file, so free memory decides
        (None, 6, {}, 11),  # the same is assumed where Windows doesn't tell
        (None, 6, {"commit_growth": 0}, 3),
        (None, 4.5, {"commit_growth": 0}, 2),
        (None, 6, {"commit_growth": 0, "worker_commit": GIB // 2}, 8),
        (None, 6, {"commit_growth": 0, "worker_commit": 3 * GIB}, 1),
        (8, 6, {"commit_growth": 0}, 8),
        (8, 1, {"commit_growth": 0, "worker_commit": 3 * GIB}, 8),
    ],
)
def test_a_pc_with_a_cuda_build_gets_its_workers(asked, commit, facts, count):
    pc = Machine("win32", 16, 8 * GIB, free_commit=int(commit * GIB), cuda_build=True, **facts)
    plan, passed = plan_for(Options(num_workers=asked), pc)
    assert (plan.strategy, plan.num_workers, passed) == ("spawn", count, [])


@pytest.mark.parametrize(
    "commit, cuda, arrays, strategy, count",
    [
        (None, True, 4, "spawn", 15),
        (64, False, 0, "spawn", 15),
        (12, True, 0, "spawn", 7),
        (40, True, 4, "spawn", 5),
        (8, True, 4, "threads", 15),
    ],
)
def test_with_a_fixed_page_file_the_count_follows_the_commit_that_is_free(commit, cuda, arrays, strategy, count):
    pc = Machine("win32", 16, 60 * GIB, free_commit=commit and commit * GIB, cuda_build=cuda, commit_growth=0)
    plan, passed = plan_for(Options(), pc, arrays=arrays * GIB)
    assert (plan.strategy, plan.num_workers) == (strategy, count)
    assert ("commit limit" in plan.reason) == (count < 15 or strategy == "threads")
    assert ("page file" in f"{plan} {passed}") == ("commit limit" in plan.reason)


@pytest.mark.parametrize(
    "settings, memory, disk, free, growth",
    [
        ([r"?:\pagefile.sys"], 8, 500, 100, 22),
        ([r"C:\pagefile.sys 0 0"], 8, 500, 100, 22),
        ([r"?:\pagefile.sys"], 1, 500, 100, 2),
        ([r"?:\pagefile.sys"], 64, 240, 100, 28),
        ([r"?:\pagefile.sys"], 8, 500, 4, 3),
        ([r"C:\pagefile.sys 2048 2048"], 8, 500, 100, 0),
        ([r"C:\pagefile.sys 1024 1024", r"D:\pagefile.sys 1024 8192"], 8, 500, 100, 7),
        ([""], 8, 500, 100, 0),
    ],
)
def test_how_far_page_files_of_2_gib_can_grow(settings, memory, disk, free, growth, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda drive: types.SimpleNamespace(total=disk * GIB, free=free * GIB))
    assert windows.growth_of(settings, memory * GIB, present=2 * GIB) == growth * GIB


@pytest.mark.core
def test_only_windows_has_a_commit_limit():
    here = Machine.here()
    assert (here.free_commit is not None) == WINDOWS and (WINDOWS or here.commit_growth is None)


@pytest.mark.core
@pytest.mark.skipif(not WINDOWS, reason="needs Windows")
def test_the_page_files_are_read_from_the_registry(monkeypatch):
    for setting, grows in (r"C:\pagefile.sys 16 16000000", True), ("", False):
        monkeypatch.setattr("winreg.QueryValueEx", mock.Mock(return_value=([setting], 7)))
        assert (windows.commit_growth() > 0) == grows


@pytest.fixture
def pc(monkeypatch):
    """Give this machine 4 cores, a fixed page file with `free` bytes, and workers that each commit `each`."""

    def become(free, each):
        facts = {"cores": 4, "free_memory": 32 * GIB, "free_commit": free, "commit_growth": 0, "cuda_build": False}
        machine = replace(Machine.here(), **facts)
        monkeypatch.setattr(Machine, "here", lambda workers=(): machine)
        monkeypatch.setattr(process_worker, "commit_of", lambda process: running.append(len(children())) or each)
        return running

    running = []  # how many workers there were at each measuring
    return become


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("each, count", [(450 * MIB, 3), (1400 * MIB, 1)])
def test_where_commit_is_short_the_first_worker_is_measured_before_others_start(each, count, pc, witness):
    winloaders.shutdown()
    running = pc(free=2 * GIB + 1500 * MIB, each=each)
    dl = WinTorchDL(Items(witness), 4, strategy="spawn")
    assert dl.plan.num_workers == 2 and "estimated to take 0.7" in dl.plan.reason
    dl.start_workers()
    assert running[0] == 1 and len(children()) == dl.plan.num_workers == count
    assert f"The first worker took {each / GIB:.1f} GiB" in dl.plan.reason
    assert values(dl) == ALL and witness.confirm("spawn")
    assert dl.plan.num_workers == count and f"measured to take {each / GIB:.1f}" in dl.plan.reason
    winloaders.shutdown()


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("asked, spare, plan", [(None, 400, "spawn 1"), (None, 0, "threads 4"), (2, 0, "spawn 2")])
def test_a_jobs_arrays_count_against_the_commit(asked, spare, plan, pc, witness):
    table = np.zeros(200 * MIB, np.uint8)
    pc(free=2 * GIB + (701 + spare) * MIB, each=0)  # without the arrays, one worker fits either way
    dl = WinTorchDL(Items(lambda index: witness(index + int(table[index]))), 4, strategy="spawn", num_workers=asked)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", WorkerFallbackWarning)
        assert values(started(dl)) == values(dl) == ALL
    assert f"{dl.plan.strategy} {dl.plan.num_workers}" == plan and len(caught) == ("threads" in plan)
    assert ("commit limit" in dl.plan.reason) == (asked is None) and witness.confirm(dl.plan.strategy)
