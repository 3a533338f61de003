"""What is particular to Windows, to macOS and to newer versions."""

import _thread
import ctypes
import gc
import importlib
import os
import shutil
import signal
import sqlite3
import sys
import threading
import time
import traceback
from contextlib import closing, nullcontext
from pathlib import Path

import psutil
import pytest
import torch
from support import WINDOWS, Items, eventually, started, values

import winloaders
from winloaders import WinTorchDL, WorkerFallbackWarning, diagnosis, on_worker_start, register, registry
from winloaders.core.system.channel import Channel
from winloaders.core.system.interrupts import uninterrupted
from winloaders.core.workers.threads import devices

ALL = list(range(64))
windows_only = pytest.mark.skipif(not WINDOWS, reason="needs Windows")


def on_processes(make, witness):
    dl = WinTorchDL(Items(lambda index: witness(make(index))), 4, strategy="spawn", num_workers=2)
    assert values(started(dl)) == ALL
    return witness.confirm("spawn")


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Imports a module of the user's, or an installed one, from its text."""

    def load(name, text, installed=False):
        (folder := tmp_path / ("site-packages" if installed else "code")).mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(text, encoding="utf-8")
        monkeypatch.syspath_prepend(folder)
        loaded.append(name)
        return importlib.import_module(name)

    loaded = []
    yield load
    for name in loaded:
        del sys.modules[name]


@pytest.mark.core
@windows_only
@pytest.mark.parametrize("when", ["import", "item"])
def test_workers_find_dlls_where_the_main_process_does(when, tmp_path, module, witness):
    (folder := tmp_path / "bin").mkdir()
    shutil.copy(Path(sys.base_prefix, "vcruntime140.dll"), folder / f"at_{when}.dll")
    pytest.raises(OSError, ctypes.CDLL, f"at_{when}.dll")
    with os.add_dll_directory(folder):
        text = "import ctypes\nctypes.CDLL('at_import.dll')" if when == "import" else ""
        slides = module(f"slides_{when}", f"{text}\nclass Slide:\n    def __call__(self, x): return x", True).Slide()
    with os.add_dll_directory(folder) if when == "item" else nullcontext():
        assert on_processes(lambda index: ctypes.CDLL(f"at_{when}.dll") and slides(index), witness)


def test_hooks_run_before_the_jobs_imports(module, witness, monkeypatch):
    monkeypatch.setattr(sys, "prepared", 0, raising=False)
    text = "import sys\nADD = getattr(sys, 'prepared', 1)\nclass Slide:\n    def __call__(self, x): return x + ADD"
    slide = module("needs_preparing", text, installed=True).Slide()
    try:
        on_worker_start(lambda: setattr(sys, "prepared", 0))
        assert on_processes(slide, witness)
    finally:
        registry.start_hooks.clear()


@pytest.mark.core
def test_a_module_may_reconfigure_or_wrap_stdout(module, witness, capsys):
    text = """
import io, os, sys
if os.getenv("_WINLOADERS_WORKER"):
    sys.stderr.reconfigure(encoding="utf-8", line_buffering=True)
    sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8")
def make(index):
    print("é" * (index == 50), end="", flush=True)
    return index
"""
    assert on_processes(module("prints_accents", text).make, witness) and capsys.readouterr().out == "é"
    winloaders.shutdown()


@pytest.mark.slow
@pytest.mark.core
def test_sqlite_opens_on_a_network_path(tmp_path, witness):
    path = ("\\\\?\\" if WINDOWS else "/") + str(tmp_path / "a 100% #1 é.db")  # as a share's, it starts with two
    with closing(sqlite3.connect(path)) as database:
        database.executescript("create table t (x); insert into t values (0)")
        assert on_processes(lambda index: index + database.execute("select x from t").fetchone()[0], witness)


@pytest.mark.core
def test_idle_workers_leave_the_working_folder(tmp_path, witness, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    (folder / "zero").write_text("0")
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        workers = on_processes(lambda index: index + int(Path("zero").read_text()), witness)
    assert eventually(lambda: not any(folder.samefile(psutil.Process(worker).cwd()) for worker in workers))
    shutil.rmtree(folder)


@pytest.mark.core
def test_a_write_that_fails_leaves_no_view_for_the_collector(monkeypatch):
    ours, theirs = Channel.pair()
    monkeypatch.setattr(sys, "unraisablehook", (ignored := []).append)
    (closer := threading.Timer(0.3, theirs.close)).start()

    def fail():
        try:
            ours.send(bytes(10**7))
        except OSError as error:
            cycle = error
        return [frame.f_locals for frame, _ in traceback.walk_tb(cycle.__traceback__)]

    assert not any(isinstance(value, memoryview) for variables in fail() for value in variables.values())
    closer.join(), ours.close(), gc.collect()
    assert ignored == []


@pytest.mark.core
def test_ctrl_c_ends_the_doctors_wait(monkeypatch):
    monkeypatch.setattr(diagnosis, "_load_with", lambda *_: (time.sleep(0.2), _thread.interrupt_main(), done.wait(60)))
    done, handler = threading.Event(), signal.signal(signal.SIGINT, signal.default_int_handler)
    began = time.monotonic()
    try:
        pytest.raises(KeyboardInterrupt, diagnosis._trial, "spawn", 60)
    finally:
        done.set(), signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - began < 50


def test_a_ctrl_c_handler_that_is_set_while_we_hold_signals_back_stays():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with uninterrupted():
            signal.signal(signal.SIGINT, print)
        assert signal.getsignal(signal.SIGINT) is print
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("strategy", ["spawn", "threads"])
def test_no_thread_uses_a_device_that_is_for_one_thread(held, strategy):
    """The `meta` device stands in for MPS."""
    weights, users = torch.ones(2, device="meta" if held else "cpu"), []

    def make(index):
        made = weights.to("meta") + index
        assert os.getpid() != main or threading.current_thread() is threading.main_thread() or users.append(1)
        return made

    dl, main = WinTorchDL(Items(make), 4, strategy=strategy, num_workers=2), os.getpid()
    devices.FOR_ONE_THREAD.add("meta")
    try:
        with pytest.warns(WorkerFallbackWarning) as caught:
            assert len(list(started(dl))) == 16
    finally:
        devices.FOR_ONE_THREAD.discard("meta")
    assert dl.plan.strategy == "serial" and "aborts the program if two threads" in str(caught[-1].message)
    assert not users and ("weights" in dl.plan.reason) == held


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs lazy annotations")
def test_annotations_may_name_what_only_a_type_checker_has(witness):
    source = """
import dataclasses
@dataclasses.dataclass
class Row:
    index: int
    frame: Missing = None
    def value(self, *, unused: list[Missing] = ()) -> Missing: return self.index
def make(index: Missing) -> int: return Row(index).value()
def same(index: Missing): return index
"""
    exec(source, script := {"__name__": "__main__"})
    make, same = script["make"], register(script["same"])
    assert on_processes(lambda index: same(make(index)), witness)
