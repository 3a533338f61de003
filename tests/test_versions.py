"""What the package requires, and what it says where the versions are wrong."""

import ast
import re
import sys
from configparser import ConfigParser
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from support import ROOT, run_python

import winloaders
from winloaders import diagnosis
from winloaders.core.system import versions

PARSER = ConfigParser()
PARSER.read(ROOT / "settings.ini")
SETTINGS = PARSER["DEFAULT"]
REQUIRED = {each.name: each.specifier for each in map(Requirement, SETTINGS["requirements"].split())}


def test_the_copies_of_each_version_agree():
    assert SETTINGS["version"] == winloaders.__version__
    assert f'requires-python = ">={SETTINGS["min_python"]}"' in (ROOT / "pyproject.toml").read_text()
    assert versions.SUPPORTED["Python"][0] == SETTINGS["min_python"]
    assert REQUIRED["torch"] == Requirement(versions.TORCH_FOR_FASTAI).specifier
    assert REQUIRED["fastai"] == ">={},!=2.8.11,<{}".format(*versions.SUPPORTED["fastai"])
    assert all(f"<{limit}" in str(REQUIRED[name]).split(",") for name, (limit, _) in versions.BREAKS_FASTAI.items())
    assert f'"{versions.TORCH_FOR_FASTAI}" torchvision --index-url' in (ROOT / "README.md").read_text(encoding="utf-8")


def test_all_that_the_package_imports_is_required():
    imported = set()
    for file in (ROOT / "winloaders").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module)
    only_if_present = {"h5py", "lmdb", "torchvision", "nbdev", "annotationlib"}
    libraries = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names - only_if_present
    homes = metadata.packages_distributions()
    assert {homes[name][0].lower().replace("_", "-") for name in libraries - {"winloaders"}} == REQUIRED.keys()


@pytest.mark.parametrize("torch", ["2.5.1+cu121", "2.14.1+cu130", "2.16.0+cu130", "2.16.0+xpu", "2.16.0", ""])
def test_no_command_swaps_a_gpu_build_of_torch_for_a_cpu_one(torch):
    commands = versions.fastai_commands(torch, "win32")
    [about_torch] = [command for command in commands if '"torch' in command]
    if torch.startswith("2.14"):
        assert about_torch.endswith(f'"torch=={torch}"')
    else:
        assert about_torch == commands[0] and "--upgrade" not in about_torch
        assert re.search(rf"--index-url .*{torch.partition('+')[2]}", about_torch)
    assert versions.TORCH_FOR_FASTAI in diagnosis.gpu_advice([], ["RTX 4090"], cuda_build=None)


def pretend(folder, name, version):
    """A program that runs in `folder` finds that version of a library."""
    (folder / f"{name}-{version}.dist-info").mkdir()
    (folder / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


IMPORT_AND_EXAMINE = """
import runpy, sys
try:
    from winloaders import *
except ImportError as error:
    print(error, file=sys.stderr)
runpy.run_module("winloaders", run_name="__main__")
"""


def test_a_fastai_that_is_too_old_gets_a_clear_message(tmp_path, monkeypatch):
    pretend(tmp_path, "fastai", "2.7.19")
    imported = run_python("-c", "from winloaders import *", cwd=tmp_path, check=False)
    monkeypatch.syspath_prepend(tmp_path)
    versions.require.cache_clear()
    report = diagnosis.doctor()
    for text in imported.stderr, repr(report):
        assert 'not 2.7.19. Run: pip install --upgrade "fastai>=' in text
    assert not report["ok"]


@pytest.mark.slow
def test_a_fastai_that_cant_be_imported_is_found_by_importing_it(tmp_path):
    pretend(tmp_path, "torch", "2.16.0+cu130")
    (tmp_path / "fastai.py").write_text("from torch.jit import no_script")
    result = run_python("-c", IMPORT_AND_EXAMINE, cwd=tmp_path, check=False)
    for text in result.stderr, result.stdout:
        assert re.search("fastai can't be imported .*no_script.*\nRun: pip install .*torch.*/whl/cu130\n", text)
    assert result.returncode == 1 and "WinTorchDL works, but" in result.stdout and "Warning" not in result.stderr
    assert re.search("Trial: spawn +works", result.stdout)


def test_a_fastai_that_imports_but_cant_load_is_found(monkeypatch):
    monkeypatch.delattr("fastai.vision.augment.tvpad")  # as in 2.8.11
    report = diagnosis.doctor()
    assert not report["ok"] and re.search("can't make a batch .*tvpad.*\nRun: pip install --upgrade", repr(report))


def test_a_library_that_is_known_to_break_part_of_fastai_is_named(monkeypatch):
    real = versions.installed
    monkeypatch.setattr(versions, "installed", lambda name: "2.3.41" if name == "fastcore" else real(name))
    monkeypatch.setattr(diagnosis, "_load_with", lambda *_: None)
    report = diagnosis.doctor()
    assert report["ok"] and re.search("(?s)2.3.41: .*can't tokenize.*Run: pip install .*fastcore<", repr(report))


@pytest.mark.slow
def test_a_newer_library_gets_one_warning(tmp_path):
    pretend(tmp_path, "torch", "3.1.0")
    code = "from winloaders import WinTorchDL, per_worker; print(len(list(WinTorchDL(range(4)))))"
    result = run_python("-c", code, cwd=tmp_path)
    assert result.stdout == "4\n" and result.stderr.count("torch 3.1.0 is newer than winloaders knows") == 1
