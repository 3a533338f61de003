"""The package as a whole: its notebooks, its imports and its commands."""

import json
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
from support import ROOT, run_python

from winloaders import cli, diagnosis, shutdown


@pytest.mark.timeout(900)
@pytest.mark.fastai  # so that it starts early
def test_the_notebooks_pass_under_nbdevs_older_command():
    command = [Path(sysconfig.get_path("scripts"), "nbdev_test"), "--n-workers", "1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace", timeout=880)
    assert result.returncode == 0 and "Success." in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
def test_importing_shadows_patches_and_starts_nothing():
    code = """
import sys, threading, random, psutil, winloaders
assert 'torch' not in sys.modules
from winloaders import WinTorchDL, register, per_worker
assert 'fastai' not in sys.modules
theirs, ours = {}, {}
for name in 'vision.all', 'text.all', 'tabular.all', 'collab':
    exec(f'from fastai.{name} import *', theirs)
def state(): return dict(vars(theirs['DataLoader'])), random.random, random.getstate(), threading.active_count()
before = state()
exec('from winloaders import *', ours)
assert theirs.keys() & ours.keys() == {'__builtins__'} and len(ours) == 19
assert state() == before and not psutil.Process().children()
"""
    assert run_python("-c", code).stdout == ""


@pytest.mark.fastai
def test_the_doctor_tries_each_strategy(capsys):
    assert cli.main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {"serial", "threads", "spawn"} <= {name for name, trial in report["trials"].items() if trial["ok"]}
    assert "Loading works." in repr(diagnosis.Report(report)) and report["plan"]["num_workers"] >= 1


@pytest.mark.fastai
@pytest.mark.restarts
def test_the_doctor_fails_when_workers_cant_start(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text("import os\nif os.getenv('CUDA_VISIBLE_DEVICES') == '-1': os._exit(7)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("WINLOADERS_STRATEGY", "spawn")
    shutdown()
    assert cli.main(["doctor"]) == 1 and re.search("(?s)exit code 7.*Loading is broken", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.fastai
def test_the_demo_trains_and_compares(capsys, monkeypatch):
    monkeypatch.setattr("winloaders.demo.write_sample_photos.__defaults__", (20,))
    assert cli.main(["demo", "--epochs", "1", "--strategy", "threads"]) == 0
    assert re.search(r"(?s)accuracy.*train: threads.*num_workers=0: +\d+ items/s.*both: +\d+", capsys.readouterr().out)


@pytest.mark.parametrize("problem, said", [("missing", "not a folder"), ("empty", "at least 10"), ("corrupt", "0.jpg")])
def test_the_demo_says_what_is_wrong_with_a_folder(problem, said, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    for number in range(12):
        (folder := tmp_path / "corrupt" / str(number)).mkdir(parents=True)
        (folder / "0.jpg").write_text("not a photo")
    assert cli.main(["demo", str(tmp_path / problem)]) == 1 and said in capsys.readouterr().err
