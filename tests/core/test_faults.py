"""Workers that die, hang or raise, and epochs that end early or overlap."""

import faulthandler
import gc
import os
import re
import socket
import sys
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker

import psutil
import pytest
import torch
from support import PROCESSES, STRATEGIES, WORKERS, Items, alive, children, eventually, posix_only, started, values

import winloaders
from winloaders import WinTorchDL, WorkerError, WorkerFallbackWarning
from winloaders.core.system.shared_memory import Block
from winloaders.core.workers import pool, supervisor

ALL = list(range(64))


def loader(make, strategy, count=64, **options):
    return started(WinTorchDL(Items(make, count), 4, strategy=strategy, **{"num_workers": 2, **options}))


def first_time(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["making", "sending"])
@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.core
def test_a_killed_worker_is_replaced_and_the_batches_are_unchanged(strategy, moment, tmp_path, witness):
    from multiprocessing import connection

    def die_halfway(pipe, data, *rest):
        if sys.platform != "win32":  # where a message is all or nothing
            os.write(pipe.fileno(), len(data).to_bytes(4, "big") + data[: len(data) // 2])
        psutil.Process().kill()

    def make(index):
        if index == 30 and os.getpid() != witness.main[0] and first_time(tmp_path / "killed"):
            connection._ConnectionBase.send_bytes = die_halfway
            if moment == "making":
                psutil.Process().kill()
        return witness(torch.rand(5000))

    torch.manual_seed(0)
    expected = torch.cat(list(loader(make, "serial")))
    torch.manual_seed(0)
    dl = loader(make, strategy)
    with pytest.warns(RuntimeWarning, match="SIGKILL|exit code") as caught:
        assert torch.equal(torch.cat(list(dl)), expected)
    assert len(caught) == 1 and dl.plan.strategy == strategy
    witness.take()
    assert eventually(lambda: list(started(dl)) and len(witness.confirm(strategy)) == 2, seconds=60)


@pytest.mark.slow
def test_a_worker_killed_between_epochs_is_replaced(witness):
    dl = loader(witness, "spawn")
    list(dl)
    psutil.Process(min(witness.confirm("spawn"))).kill()
    with pytest.warns(RuntimeWarning, match="replaced"):
        assert values(started(dl)) == ALL


@pytest.mark.slow
@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.core
def test_an_item_that_crashes_every_worker_is_named_and_never_tried_here(strategy):
    def make(index):
        if index == 41:
            faulthandler._sigsegv() if sys.platform != "win32" else os._exit(9)
        return index

    data = Items(make)
    data.files = [f"photos/{index}.jpg" for index in ALL]
    dl, seen = started(WinTorchDL(data, 4, strategy=strategy, num_workers=3)), []
    with pytest.warns(RuntimeWarning), pytest.raises(WorkerError, match=r"item 41 \(photos/41.jpg\).*(SIGSEGV|code 9)"):
        seen.extend(dl)
    assert values(seen) == ALL[: len(seen) * 4] and len(seen) <= 10


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(first)
        self.second = (n for n in second)


@pytest.mark.slow
@pytest.mark.parametrize("error", [ValueError("bad"), Unpicklable("bad", []), SystemExit("bad")], ids=repr)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core
def test_an_exception_arrives_as_it_would_without_workers(strategy, error):
    kind = type(error)

    def make(index):
        if index == 42:
            raise kind("bad", []) if kind is Unpicklable else kind("bad")
        return index

    dl, seen = loader(make, strategy), []
    with pytest.raises(kind) as caught:
        seen.extend(dl)
    text = "".join(traceback.format_exception(caught.value))
    assert values(seen) == ALL[:40] and "item 42" in text and text.count("Traceback") == 1
    assert traceback.extract_tb(caught.tb)[-1].name == "make" and dl.plan.strategy == strategy


def hanging_at(place, release):
    def stuck_in_decoder(index):
        while index == place and not release.exists():
            time.sleep(0.02)
        return index

    return stuck_in_decoder


@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.core
def test_a_stall_is_reported_with_the_item_and_the_stack(strategy, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "STALL_SECONDS", 1)
    dl, said = loader(hanging_at(30, tmp_path / "go"), strategy), []
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *rest: (said.append(str(message)), (tmp_path / "go").touch())
        assert values(dl) == ALL
    [message] = said
    assert "item 30" in message and "stuck_in_decoder" in message and "timeout=" in message


@pytest.mark.slow
@pytest.mark.parametrize("place", [2, 30])
@pytest.mark.parametrize("strategy", ["spawn", "threads"])
@pytest.mark.core
def test_a_timeout_raises_and_the_next_epoch_works(strategy, place, tmp_path):
    dl = WinTorchDL(Items(hanging_at(place, tmp_path / "go")), 4, strategy=strategy, num_workers=2, timeout=1)
    with pytest.raises(WorkerError, match=f"(?s)item {place}:.*stuck_in_decoder"):
        list(dl)
    (tmp_path / "go").touch()
    assert values(dl) == ALL


@posix_only
def test_a_worker_that_holds_the_gil_still_gives_its_stack():
    def backtracking(index):
        return index + bool(re.match("(a*)*b", "a" * 80 * (index == 30)))

    with pytest.raises(WorkerError, match="(?s)item 30:.*backtracking"):
        list(loader(backtracking, PROCESSES[0], timeout=1))


@pytest.mark.slow
def test_a_worker_stuck_on_an_abandoned_epoch_is_replaced(tmp_path):
    dl = loader(hanging_at(22, tmp_path / "never"), "spawn", num_workers=1)
    for number, _ in enumerate(dl):
        if number == 4:
            time.sleep(0.2)
            break
    assert values(loader(abs, "spawn", num_workers=1)) == ALL


@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.core
def test_breaks_and_overlapping_epochs_mix_nothing_up(strategy):
    noise = torch.Generator()

    def numbered(offset):
        class Data(Items):
            def __getitem__(self, index):
                return offset + index + torch.rand((), generator=noise, dtype=torch.float64).item()

        return Data(None)

    def run(strategy):
        torch.manual_seed(0)
        noise.manual_seed(1)
        train, valid = (started(WinTorchDL(numbered(n), 4, strategy=strategy, num_workers=2)) for n in (0, 100))
        seen = []
        for stop in (1, 7):
            seen += [batch for batch, _ in zip(train, range(stop))]
        seen += [batch for pair in zip(train, train) for batch in pair]
        for number, batch in enumerate(train):
            seen += [batch, *(valid if number % 6 == 5 else ())]
        return values(seen)

    assert run(strategy) == run("serial")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.core
def test_loaders_can_be_used_from_several_threads(strategy):
    def run(seed):
        generator = torch.Generator().manual_seed(seed)
        data = Items(lambda index: index + torch.rand(()).item())
        dl = started(WinTorchDL(data, 4, True, generator=generator, strategy=strategy, num_workers=2))
        return values(dl) + values(dl)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(3))) == [run(seed) for seed in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", PROCESSES)
def test_without_shared_memory_batches_and_arrays_take_the_pipe(strategy, monkeypatch, witness):
    table = torch.arange(64).repeat(8000, 1).T.contiguous()

    def make(index):
        if os.getpid() != witness.main[0]:
            Block.create = classmethod(lambda cls, size: None)
        return witness(table[index])

    winloaders.shutdown()
    monkeypatch.setattr(Block, "create", classmethod(lambda cls, size: None))
    assert torch.equal(torch.cat(list(loader(make, strategy))), table)
    witness.confirm(strategy)
    winloaders.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("allowed", [0, 1])
def test_when_windows_is_out_of_memory_fewer_workers_start(allowed, tmp_path, witness):
    class Library:
        def __reduce__(self):
            return load_library, (tmp_path, allowed, os.getpid())

    data = Items(witness)
    data.library = Library()
    dl = WinTorchDL(data, 4, strategy="spawn", num_workers=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", WorkerFallbackWarning)
        assert values(started(dl)) == ALL
    assert (dl.plan.strategy, dl.plan.num_workers, len(caught)) == (("spawn", 1, 0) if allowed else ("threads", 2, 1))
    assert "1455" in dl.plan.reason and witness.confirm(dl.plan.strategy)


def load_library(folder, allowed, main):
    if allowed and os.getpid() != main and first_time(folder / "first"):
        (folder / str(os.getpid())).touch()
    if os.getpid() != main and not (folder / str(os.getpid())).exists():
        error = OSError("The paging file is too small (1455)")
        error.winerror = 1455
        raise error


@pytest.mark.slow
@pytest.mark.core
def test_idle_workers_leave_and_come_back(monkeypatch, witness):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.5)
    dl = loader(witness, "spawn", num_workers=1, idle_minutes=0.01)
    batches = iter(dl)
    seen = [next(batches) for _ in range(6)]
    [worker] = witness.confirm("spawn")
    assert eventually(lambda: not alive(worker))
    monkeypatch.undo()
    assert values([*seen, *batches]) == ALL and witness.confirm("spawn") - {worker}


@pytest.mark.slow
@pytest.mark.parametrize("strategy", WORKERS)
def test_shutdown_in_the_middle_of_an_epoch_loses_nothing(strategy):
    seen = []
    for batch in loader(abs, strategy, num_workers=1):
        seen.append(batch)
        if len(seen) == 8:
            winloaders.shutdown()
            assert not children()
    assert values(seen) == ALL


@pytest.mark.slow
@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.core
def test_what_a_worker_prints_or_warns_shows_once(strategy, capsys):
    def make(index):
        print(f"item {index}")
        if index == 50:
            warnings.warn("odd size", DeprecationWarning, stacklevel=1)
        return index

    with pytest.warns(DeprecationWarning, match="odd size"):
        list(loader(make, strategy))
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(f"item {index}" for index in ALL)


@posix_only
@pytest.mark.parametrize("strategy", WORKERS)
def test_epochs_leave_no_descriptors_for_the_garbage_collector(strategy):
    resource_tracker.ensure_running()  # each job then takes a descriptor for it along
    dl = loader(lambda index: torch.full([9000], index), strategy)
    list(dl)
    gc.disable()
    try:
        before = psutil.Process().num_fds()
        for _ in range(8):
            list(dl)
        assert eventually(lambda: psutil.Process().num_fds() <= before + 2)  # a worker may send its first batch late
    finally:
        gc.enable()


def test_a_default_socket_timeout_doesnt_break_the_pipe():
    winloaders.shutdown()
    socket.setdefaulttimeout(0.001)
    try:
        assert values(batch[:, 0] for batch in loader(lambda index: torch.full([9000], index), PROCESSES[0])) == ALL
    finally:
        socket.setdefaulttimeout(None)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", WORKERS)
def test_an_error_that_passes_is_tried_again_on_a_worker(strategy, tmp_path, witness):
    def make(index):
        if index in (30, 60) and first_time(tmp_path / str(index)):
            raise TimeoutError("the share didn't answer")
        return witness(index)

    dl = loader(make, strategy)
    assert values(dl) == values(dl) == ALL and dl.plan.strategy == strategy and witness.confirm(strategy)
