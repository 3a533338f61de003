"""What a release holds, and what it keeps of earlier ones."""

import os
import shutil
import subprocess
import zipfile

import pytest
from support import ROOT, SCRIPTS, run_python

pytestmark = pytest.mark.program
KEPT = ["same names", "same files", "same batches"]
RELEASES = {
    "97e9531": KEPT,
    "c5c5445": [*KEPT, "same states"],
    "21d510b": [*KEPT, "same states", "same state of version 2", "same fits", "same export under enable"],
}


def test_the_names_files_and_batches_of_each_release_are_kept(photos, tmp_path):
    """A release itself writes the files, since a pickled function only opens in the Python that wrote it."""

    def run(mode, package, *folders):
        environment = {**os.environ, "PYTHONPATH": str(package)}
        result = run_python(SCRIPTS / "stored_files.py", mode, photos, *folders, cwd=tmp_path, env=environment)
        used, *said = result.stdout.splitlines()
        assert package.samefile(used)
        return said

    for commit in RELEASES:
        archive = ["git", "archive", "--output", tmp_path / "release.zip", commit, "winloaders"]
        if not shutil.which("git") or subprocess.run(archive, cwd=ROOT, capture_output=True).returncode:
            pytest.skip("needs a clone with its history")
        shutil.unpack_archive(tmp_path / "release.zip", release := tmp_path / f"release {commit}")
        (tmp_path / commit).mkdir()
        run("write", release, tmp_path / commit)
    said = run("read", ROOT, *(tmp_path / commit for commit in RELEASES))
    assert said == [line for lines in RELEASES.values() for line in lines]


def test_the_wheel_holds_every_module_and_runs_the_demo(photos, tmp_path):
    shutil.copytree(ROOT / "winloaders", tmp_path / "source" / "winloaders")
    for name in ("LICENSE", "README.md", "pyproject.toml", "settings.ini", "setup.py"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tmp_path / "source")
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if name.endswith(".py")}
    assert held == {file.relative_to(ROOT).as_posix() for file in (ROOT / "winloaders").rglob("*.py")}

    run_python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site := tmp_path / "site", wheel)
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert str(site) in run_python("-c", "import winloaders; print(winloaders.__file__)", **outside).stdout
    command = shutil.which("winloaders", path=site / "bin")
    for file in sorted(photos.rglob("*.jpg"))[::5]:
        (folder := tmp_path / "photos" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    options = "--epochs", 1, "--strategy", "spawn", "--num-workers", 1
    demo = run_python("demo", "photos", *options, python=command, **outside)
    assert "train: spawn, 1 spawned worker" in demo.stdout
