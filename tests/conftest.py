import compileall
import gc
import os
import threading
from pathlib import Path

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # before torch: its idle threads would spin on another test's core

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import ROOT, Witness, children, eventually, shared_blocks

import winloaders
from winloaders.core.workers.spawn.executor import spawned_workers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def owner_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("winloaders")]


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # hundreds of interpreters import these, and may not write bytecode
        compileall.compile_dir(ROOT / "winloaders", quiet=1)
        compileall.compile_dir(ROOT / "tests", maxlevels=1, quiet=1)


def pytest_collection_modifyitems(items):
    """Most of the time goes on imports, so order the tests for the kept workers to start as seldom as can be."""

    def place(item):
        marks = {mark.name for mark in item.iter_markers()}
        return "program" in marks, "fastai" not in marks, "restarts" in marks

    for item in items:
        if item.get_closest_marker("program"):
            item.add_marker("slow")
    items.sort(key=place)
    gc.freeze()  # or each collection goes through all of fastai, here and in forked workers


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def only_the_kept_pool_is_left(monkeypatch):
    for name in ("WINLOADERS_STRATEGY", "WINLOADERS_NUM_WORKERS"):
        monkeypatch.delenv(name, raising=False)
    yield

    def clean():
        return len(owner_threads()) <= spawned_workers() >= len(children())

    if not eventually(clean, 0.5):
        gc.collect()  # a traceback may hold an unfinished epoch
    assert eventually(clean), (owner_threads(), children())


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("WINLOADERS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.delenv("WINLOADERS_CACHE_GB", raising=False)


@pytest.fixture(autouse=True, scope="session")
def nothing_is_left():
    yield
    winloaders.shutdown()
    gc.collect()
    assert (owner_threads(), children(), shared_blocks()) == ([], [], 0)


@pytest.fixture
def witness(tmp_path):
    return Witness(tmp_path / "witness")


@pytest.fixture
def one_thread():
    """Stock fastai is the reference on one torch thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder with a subfolder for each class: `WINLOADERS_TEST_PHOTOS`, or crops of scikit-learn's photos."""
    if folder := os.environ.get("WINLOADERS_TEST_PHOTOS"):
        return Path(folder).resolve()
    from winloaders.demo import write_sample_photos

    return write_sample_photos(tmp_path_factory.mktemp("photos"), count=100)


@pytest.fixture(scope="session")
def files(photos):
    """48 photos, from every class."""
    found = sorted(photos.rglob("*.jpg"))
    return found[:: len(found) // 48][:48]


@pytest.fixture(scope="session")
def odd(tmp_path_factory):
    """Images of every kind that users' folders hold."""
    from PIL import Image
    from sklearn.datasets import load_sample_image

    folder, photo, exif = (
        tmp_path_factory.mktemp("odd é"),
        Image.fromarray(load_sample_image("china.jpg")).resize((320, 213)),
        Image.Exif(),
    )
    exif[0x0112] = 6
    alpha = photo.convert("RGBA")
    alpha.putalpha(photo.convert("L"))
    for name, image, keywords in [
        ("plain.jpg", photo, {}),
        ("cmyk.jpg", photo.convert("CMYK"), {}),
        ("grey.jpg", photo.convert("L"), {}),
        ("progressive.jpg", photo, {"progressive": True}),
        ("rotated.jpg", photo, {"exif": exif}),
        ("two frames.jpg", photo, {"format": "MPO", "save_all": True, "append_images": [photo.rotate(90)]}),
        ("wide.jpg", photo.resize((900, 1)), {}),
        ("tall.jpg", photo.resize((3, 700)), {}),
        ("square.jpg", photo.resize((32, 32)), {}),
        ("really a png.jpg", photo, {"format": "PNG"}),
        ("palette.png", photo.convert("P"), {"transparency": 3}),
        ("alpha.png", alpha, {}),
        ("bits.png", photo.convert("1"), {}),
        ("deep.png", photo.convert("L").convert("I;16"), {}),
        ("rotated.tif", photo, {"exif": exif}),
        ("mapped.pgm", photo.convert("L"), {}),
        ("palette.gif", photo, {}),
        ("lossy.webp", alpha, {}),
    ]:
        image.save(folder / name, **keywords)
    return sorted(folder.iterdir())
