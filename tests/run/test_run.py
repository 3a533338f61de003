"""`winloaders run` and `%load_ext winloaders`: other people's programs, unedited."""

import json
import os
import random
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import SCRIPTS, Items, posix_only, run_python, started, values
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import winloaders
from winloaders import WinTorchDL
from winloaders.run.program import take_over

RUN = "-m", "winloaders", "run"
NO_LOADER = "winloaders: the main process used no DataLoader of torch's or fastai's.\n"


def report_of(result):
    return json.loads(result.stdout.partition("report:")[2])


@pytest.mark.core
@pytest.mark.program
def test_an_unguarded_torch_script_gets_spawned_workers_and_no_fastai(tmp_path, monkeypatch):
    monkeypatch.setenv("WINLOADERS_STRATEGY", "spawn")
    arguments = ["wait", "--epochs", "2", "-m", "--", "--help", "two words"]
    result = run_python(*RUN, SCRIPTS / "someone_elses.py", *arguments, cwd=tmp_path, check=False)
    assert result.returncode == 7, result.stderr
    assert report_of(result) == {
        "squares": True,
        "workers": True,
        "fastai": False,
        "stream": list(range(20)),
        "before_torch": [],
        "arguments": arguments,
    }
    assert (tmp_path / "top level").read_text() == "ran\n" and "Warning" not in result.stderr
    lines = result.stderr.splitlines()
    assert lines[:2] == ["winloaders:", "  loader (DataLoader of Squares, 64 items)"]
    assert lines[2].startswith("    The main process made all 16 batches.")  # while the workers were starting
    assert re.search(r"64 items\), in all\n +Workers made \d+ %.*\n +It loads with \d spawned worker", result.stderr)
    assert "(DataLoader of Stream)\n    The main process made" in result.stderr
    assert "might read the whole" in result.stderr


@pytest.mark.program
def test_a_flag_keeps_zero(tmp_path):
    result = run_python(*RUN, "--keep-zero", SCRIPTS / "someone_elses.py", "once", cwd=tmp_path, check=False)
    assert report_of(result)["squares"] and not report_of(result)["workers"]
    assert "Workers made" not in result.stderr and "--keep-zero keeps it" in result.stderr


WHO_AM_I = """
import atexit, sys
print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path, sorted(globals()))
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
"""
OWN_PROCESSES = """
import multiprocessing
class Answer:
    pass
def answer():
    return Answer()
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(type(pool.apply_async(answer).get(60)) is Answer)
"""
PROGRAMS = {
    "who": WHO_AM_I,
    "raises": "def fail():\n    raise KeyError(1)\ntry:\n    fail()\nfinally:\n    [][0]\n",
    "misspelt": "def (",
    "message": "import sys\nsys.exit('no GPU')",
    "own_hook": "import sys, traceback\nsys.excepthook = lambda k, e, trace: traceback.print_tb(trace)\n1 / 0",
    "latin": "# coding: latin-1\nprint(ascii('\xe9'))",
    "processes": OWN_PROCESSES,
    "__main__": WHO_AM_I,
}


@pytest.mark.program
@pytest.mark.parametrize(
    "command",
    [
        *(f"tools/{name}.py -x 1" for name in PROGRAMS),
        *("missing.py", "tools a", "-m tools.who a", "-m tools.raises", "-m tools", "-m missing"),
    ],
)
def test_a_program_runs_as_under_python(command, tmp_path):
    (tmp_path / "tools").mkdir()
    for name, source in PROGRAMS.items():
        (tmp_path / "tools" / f"{name}.py").write_text(source, encoding="latin-1")
    stock, ours = (run_python(*start, *command.split(), cwd=tmp_path, check=False) for start in ((), RUN))
    summary = "" if stock.returncode else NO_LOADER
    assert (ours.returncode, ours.stdout, ours.stderr) == (stock.returncode, stock.stdout, stock.stderr + summary)


@pytest.mark.core
@pytest.mark.program
@pytest.mark.parametrize("path", [os.path.join(".", "who.py"), "tools/../who.py", "tools//who.py"])
def test_a_path_with_dots_gives_the_file_and_the_search_path_that_python_gives(path, tmp_path):
    (tmp_path / "tools").mkdir()
    for folder in tmp_path, tmp_path / "tools":
        (folder / "who.py").write_text(WHO_AM_I)
    assert run_python(*RUN, path, cwd=tmp_path).stdout == run_python(path, cwd=tmp_path).stdout


@posix_only
@pytest.mark.program
def test_ctrl_c_ends_it_as_under_python(tmp_path):
    (tmp_path / "train.py").write_text(
        "import signal, time, torch\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job ignores it
        "loader = torch.utils.data.DataLoader(range(10**4), collate_fn=lambda _: time.sleep(0.01))\n"
        "for number, batch in enumerate(loader):\n"
        "    if number == 40:\n"
        "        print(flush=True)\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *RUN, "train.py"], cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT and "train.py" in said.splitlines()[1]
    assert said.count("Traceback") == 1 and "KeyboardInterrupt\nwinloaders:" in said


FASTAI_LATER = """
import os, sys, time
from winloaders import WinTorchDL
import torch
stock = torch.utils.data.DataLoader(range(8), 4, collate_fn=sum)
WinTorchDL.from_dl(stock).benchmark_workers(["threads"], [1], 0.01)
assert "fastai" not in sys.modules
from fastai.data.transforms import Datasets
def note(item):
    time.sleep(0.005)
    open(f"maker {os.getpid()}", "w").close()
    return item
dls = Datasets(range(64), [[note]]).dataloaders(bs=4, num_workers=0)
dls.start_workers()
print(sum(int(batch.sum()) for (batch,) in dls.train))
torch.left_open = iter(dls.train)
for _ in range(8):
    next(torch.left_open)
"""


@pytest.mark.program
def test_fastai_gets_its_part_when_the_program_imports_it(tmp_path):
    (tmp_path / "train.py").write_text(FASTAI_LATER)
    result = run_python(*RUN, "train.py", cwd=tmp_path)
    assert result.stdout.endswith("2016\n") and len(list(tmp_path.glob("maker *"))) > 1
    assert re.search(r"training \(TfmdDL of Datasets, 64 items, shuffled\)\n +Workers made", result.stderr)
    assert "Exception ignored" not in result.stderr


@pytest.fixture
def taken_over(monkeypatch):
    monkeypatch.setenv("WINLOADERS_STRATEGY", "threads")
    summary = take_over()
    yield summary.report
    winloaders.disable()
    summary.close()


def seed_worker(worker_id):
    seed = get_worker_info().seed % 2**32
    np.random.seed(seed)
    random.seed(seed)


def pick_shard(worker_id):
    get_worker_info().dataset.count = worker_id


class Unsplit(IterableDataset):
    def __iter__(self):
        return iter(range(64))


def test_zero_is_replaced_unless_workers_would_change_the_data(taken_over, witness):
    data = Items(witness)
    cases = [
        (DataLoader(data, 4), "threads"),
        (DataLoader(data, 4, worker_init_fn=seed_worker), "threads"),
        (DataLoader(data, 4, worker_init_fn=lambda worker_id: torch.manual_seed(worker_id)), "threads"),
        (DataLoader(data, 4, worker_init_fn=pick_shard), "threads"),  # which doesn't run, as under python
        (DataLoader(data, 4, worker_init_fn=lambda worker_id: os._exit(1)), "threads"),
        (DataLoader(Unsplit(), 4), "serial"),
        (WinTorchDL(data, 4, num_workers=0), "serial"),
    ]
    for loader, strategy in cases:
        assert values(started(loader)) == list(range(64)) and loader.plan.strategy == strategy
        assert loader.num_workers == 0
        witness.confirm(strategy)


def test_a_written_count_is_kept_and_enable_leaves_the_rest_on(taken_over):
    winloaders.enable(fallback=False)
    assert DataLoader(Items(abs), 4, num_workers=1).plan.num_workers == 1
    assert DataLoader(Unsplit(), 4).plan.num_workers == 0


def test_the_summary_joins_loaders_that_are_alike_and_is_short(taken_over, capsys):
    for count in [64, 64, 64, *range(1, 20)]:
        assert len(values(DataLoader(list(range(count)), 4))) == count
    taken_over()
    said = capsys.readouterr().err
    assert said.count("(DataLoader of list, 64 items)") == 1 and said.endswith("And 8 more.\n")


def test_the_summary_comes_after_a_first_epoch_and_again_only_with_news(taken_over, capsys):
    loader = started(DataLoader(Items(abs, 400), 4))
    next(iter(loader))  # a look at one batch is no epoch
    assert capsys.readouterr().err == ""
    values(loader)
    said = capsys.readouterr().err
    share = re.search(r"\n +Workers made (\d+) % of 101 batches\. The loop waited for data [\d.]+ s of [\d.]+ s", said)
    assert 80 < int(share[1]) < 100 and "threads" in said and "Random" not in said
    values(loader)
    taken_over()
    assert capsys.readouterr().err == ""
    for _ in range(4):  # after which the loader gives its workers up
        next(iter(loader))
    taken_over()
    assert re.search(r"(?s)400 items\), in all\n +Workers made.*no workers.*after one batch", capsys.readouterr().err)


NAMED = """
train_loader, valid_loader = (DataLoader(Items(lambda index: random.random()), 4) for _ in range(2))
def run(loader):
    for batch in loader:
        pass
run(train_loader), run(valid_loader)
run(DataLoader(range(8), 4))
run(DataLoader(range(8), 4))
"""


def test_the_summary_tells_loaders_apart_and_of_other_draws_once(taken_over, capsys):
    exec(NAMED, {"__name__": "__main__", "DataLoader": DataLoader, "Items": Items, "random": random})
    said = capsys.readouterr().err
    places = [f"line 4 of run(), called from line {line}" for line in (7, 8)]
    assert re.findall(r"(?m)^  (\S.*) \(DataLoader", said) == ["train_loader", "valid_loader", *places]
    assert said.count("Random transforms draw other numbers") == 1


def test_the_summary_doesnt_credit_workers_that_made_nothing(taken_over, capsys):
    values(DataLoader(Items(abs, 8), 4))
    said = capsys.readouterr().err
    assert "The main process made all 2 batches." in said and "It loads with 2" not in said
