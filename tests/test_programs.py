"""Whole programs: scripts, kernels, signals and odd hosts."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from support import PROCESSES, SCRIPTS, WINDOWS, WORKERS, alive, eventually, linux_only, posix_only, run_python

from winloaders.core.system.machine import Machine

pytestmark = pytest.mark.program
SPAWN = "auto" if WINDOWS else "spawn"


@pytest.mark.core
def test_a_script_without_a_guard_trains_on_spawned_workers(photos, tmp_path):
    folder = tmp_path / "my données"
    folder.mkdir()
    script = shutil.copy(SCRIPTS / "train_unguarded.py", folder)
    result = run_python(script, photos, SPAWN, cwd=folder)
    assert "result: spawn spawn 2 True" in result.stdout
    assert (folder / "top level").read_text() == "ran\n"
    assert "Worker" not in result.stderr and result.stderr.count("FutureWarning") <= 1


def test_a_module_that_loads_while_it_is_imported_runs_once(tmp_path):
    shutil.copy(SCRIPTS / "load_unguarded.py", tmp_path)
    result = run_python("-c", "import load_unguarded", cwd=tmp_path)
    assert result.stdout == "spawn 2\n" and (tmp_path / "top level").read_text() == "ran\n"


@pytest.fixture
def kernel(tmp_path):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(startup_timeout=200, cwd=tmp_path)

    def run(code, interrupt_at=None, typed=()):
        said, answers = [], iter(typed)

        def prompt(message):
            said.append("<prompt>")
            client.input(next(answers, "q"))

        def hear(message):
            content = message["content"]
            said.append(content.get("text", "") + content.get("ename", ""))
            if interrupt_at and interrupt_at in content.get("text", ""):
                manager.interrupt_kernel()

        client.execute_interactive(
            code, output_hook=hear, stdin_hook=prompt, allow_stdin=True, timeout=250, stop_on_error=False
        )
        return "".join(said)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.core
def test_a_notebook_trains_reruns_a_cell_and_survives_an_interrupt(kernel, photos, tmp_path):
    kernel(f"import sys; sys.argv = ['', {str(photos)!r}, {SPAWN!r}]")
    assert "result: spawn spawn 2 True" in kernel((SCRIPTS / "train_unguarded.py").read_text())
    assert (tmp_path / "top level").read_text() == "ran\n"

    kernel("def scale(x): return x\ndl = WinDL(range(64), bs=4, after_item=lambda x: scale(x), strategy='spawn')")
    assert kernel("dl.start_workers(); print(int(sum(map(sum, dl))))") == "2016\n"
    kernel("def scale(x):\n    if x == 60: print('from a worker')\n    return 2 * x")
    assert kernel("print(int(sum(map(sum, dl))))") == "from a worker\n4032\n"

    for strategy in WORKERS:
        kernel("def scale(x):\n    if x == 30: print('stuck', flush=True); time.sleep(5)\n    return x")
        assert kernel(f"list(dl.new(strategy={strategy!r}))", interrupt_at="stuck") == "stuck\nKeyboardInterrupt"
    kernel("import pdb\ndef scale(x):\n    if x == 50: pdb.set_trace()\n    return x")
    said = kernel("print('sum', int(sum(map(sum, dl))), dl.plan.strategy)", typed=["p x + 900", "c"])
    assert said.count("<prompt>") == 2 and "950" in said and "sum 2016 spawn" in said and "Warning" not in said
    kernel("def scale(x): return 1 // (x - 50)\nlist(dl)")
    assert "950" in kernel("%debug", typed=["p x + 900"])
    assert "Error" not in kernel("learn.fit(1)")
    assert kernel("print(dls.train.plan.strategy)") == "spawn\n"

    assert kernel("%load_ext winloaders\n%env WINLOADERS_STRATEGY=spawn") == "env: WINLOADERS_STRATEGY=spawn\n"
    kernel("def show_process(items): print(os.getpid(), file=sys.stderr)")
    kernel("dl = torch.utils.data.DataLoader(range(58), 2, num_workers=0, collate_fn=show_process)")
    said = kernel("dl.start_workers(); _ = list(dl)")
    assert len(set(re.findall(r"(?m)^\d+$", said))) > 1 and re.search(r"dl \(.*58 items\)\n +Workers made", said)
    assert "winloaders" not in kernel("_ = list(dl)")
    kernel("import concurrent.futures, multiprocessing\nFACTOR = 7\ndef times(x): return FACTOR * x")
    pool = "concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))"
    assert kernel(f"with {pool} as pool: print(list(pool.map(times, range(3))))") == "[0, 7, 14]\n"
    kernel("def whose(x): return os.getpid()")
    assert kernel("print(os.getpid() in parallel(whose, range(2), n_workers=1, method='spawn'))") == "False\n"
    assert kernel("%unload_ext winloaders\nprint(hasattr(dl, 'plan'))") == "False\n"


@contextmanager
def loading(*arguments):
    command = [sys.executable, str(SCRIPTS / "keep_loading.py"), *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=not WINDOWS, **pipes) as program:
        try:
            yield program, [int(pid) for pid in program.stdout.readline().split()]
        finally:
            program.kill()


@posix_only
@pytest.mark.parametrize("strategy", WORKERS)
def test_ctrl_c_returns_at_once_and_the_exit_is_silent(strategy):
    with loading(strategy) as (program, workers):
        os.killpg(program.pid, signal.SIGINT)  # the program's own group, as a terminal would
        assert program.stdout.readline() == "interrupted\n"
        assert program.communicate(timeout=60) == ("loaded again\n", "") and program.returncode == 0
    assert len(workers) == 2 * (strategy != "threads") and not any(map(alive, workers))


@pytest.mark.core
@pytest.mark.parametrize("strategy", PROCESSES)
def test_workers_end_with_a_killed_parent_even_if_they_are_stuck(strategy):
    names = set(os.listdir("/dev/shm")) if sys.platform == "linux" else None
    with loading(strategy, "stuck") as (program, workers):
        time.sleep(0.5)
        program.kill()
        assert len(workers) == 2 and eventually(lambda: not any(map(alive, workers)), 5)
    assert names is None or set(os.listdir("/dev/shm")) <= names


@pytest.mark.parametrize(
    "host, plans",
    [
        pytest.param("embedded", ["spawn"], marks=pytest.mark.core),
        pytest.param("frozen", ["threads", "spawn"], marks=pytest.mark.core),
        ("daemon_without_console", ["spawn"]),
        pytest.param("forked_after_loading", ["spawn"] * 3, marks=linux_only),
        pytest.param("no_more_processes", ["threads"] * 2, marks=linux_only),
        pytest.param("no_room_for_a_copy", ["threads"], marks=linux_only),
        pytest.param("small_shared_memory", ["spawn"], marks=linux_only),
    ],
)
def test_odd_hosts(host, plans, tmp_path):
    (tmp_path / "host").write_text("#!/bin/sh\ntouch relaunched\n")
    (tmp_path / "host").chmod(0o755)
    run_python("-B", SCRIPTS / "odd_hosts.py", host, cwd=tmp_path)
    assert [line.partition(",")[0] for line in (tmp_path / "plans").read_text().splitlines()] == plans
    assert not (tmp_path / "relaunched").exists()


@pytest.mark.core
@pytest.mark.skipif(not WINDOWS, reason="needs Windows")
def test_pythonw_in_a_virtual_environment(tmp_path):
    home = tmp_path / "mon environnement é"
    run_python("-m", "venv", "--without-pip", home)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    run_python(
        SCRIPTS / "odd_hosts.py", "daemon", python=home / "Scripts" / "pythonw.exe", cwd=tmp_path, env=environment
    )
    assert (tmp_path / "plans").read_text().startswith("spawn")


def two_ranks(mode, folder):
    def start(rank):
        ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        local = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, str(SCRIPTS / "two_ranks.py"), mode]
        return subprocess.Popen(
            command, cwd=folder, env={**os.environ, **ranks, **local}, stderr=subprocess.PIPE, text=True
        )

    with start("0") as first, start("1") as second:
        try:
            errors = [rank.communicate(timeout=200)[1] for rank in (second, first)][::-1]
        finally:
            first.kill(), second.kill()
    workers = {int(path.name.split()[-1]) for path in folder.glob("made by *")} - {first.pid, second.pid}
    assert workers and not any(map(alive, workers))
    return errors, workers


def under_torchrun(mode, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = "-m", "torch.distributed.run", "--nproc-per-node", 2, *address, SCRIPTS / "two_ranks.py", mode
    errors = [run_python(*command, cwd=folder, env=environment).stderr]
    assert [json.loads((folder / f"stream {rank}").read_text()) for rank in range(2)] == [[0, 2, 4], [1, 3, 5]]
    makers = {int(path.name.split()[-1]) for path in folder.glob("made by *")}
    assert eventually(lambda: not any(map(alive, makers)))
    return errors, makers - {int(path.name.split()[-1]) for path in folder.glob("rank in *")}


@linux_only
@pytest.mark.parametrize("mode", ["torch", "fastai"])
def test_two_ranks_cover_each_item_once_with_their_own_augmentations(mode, tmp_path):
    errors, workers = (under_torchrun if mode == "torch" else two_ranks)(mode, tmp_path)
    assert not any("Traceback" in text for text in errors), errors
    ranks = [json.loads((tmp_path / f"rank {rank}").read_text()) for rank in range(2)]
    for first, second in zip(*ranks):
        indices, draws = zip(*first, *second)
        assert sorted(indices) == list(range(96)) and len(set(draws)) == 96
    assert len(ranks[0]) == 2 and (mode == "fastai" or 0 < len(workers) <= max(2, Machine.here().cores))


@linux_only
def test_a_rank_whose_transform_raises_prints_one_traceback(tmp_path):
    errors, _ = two_ranks("raise", tmp_path)
    assert [text.count("Traceback") for text in errors] == [0, 1]
    assert 'raise KeyError("no label")' in errors[1] and "item 71" in errors[1]
