"""The image options for torch datasets. The dataset's own `__getitem__` is the reference."""

import inspect
import os
import shutil
import time
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from support import WORKERS, assert_same, decibels, run_python, started
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from winloaders import WinTorchDL, cached
from winloaders.cache.store import Store
from winloaders.core.job.clock import clock
from winloaders.for_torch.job import TorchJob
from winloaders.images import any_dataset, views
from winloaders.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:.*ToTensor", "ignore:Palette images")

PIPELINES = {
    "training": lambda t: [t.RandomResizedCrop(128), t.RandomHorizontalFlip(), t.ToTensor()],
    "normalized": lambda t: [t.RandomResizedCrop((20, 30)), t.ToTensor(), t.Normalize([0.4, 0.5, 0.6], [1.0])],
    "reduced": lambda t: [t.RandomResizedCrop(24, (0.7, 1)), t.RandomVerticalFlip(), t.ToTensor()],
    "validation": lambda t: [t.Resize(120), t.CenterCrop(128), t.ToTensor()],
    "right size already": lambda t: [t.Resize(213, max_size=400), t.RandomHorizontalFlip(1), t.ToTensor()],
    "bicubic": lambda t: [t.Resize((100, 140), t.InterpolationMode.BICUBIC), t.ColorJitter(0.1), t.ToTensor()],
    "nested": lambda t: [t.Compose([t.Resize([110]), t.Grayscale()]), t.ToTensor()],
}


def folder_of(files, steps, version=v1, **keywords):
    dataset = ImageFolder(files[0].parent.parent, version.Compose(steps), allow_empty=True, **keywords)
    dataset.samples = [(str(file), number % 3) for number, file in enumerate(files)]
    return dataset


def outcomes(make, count):
    """Each item or its error, and the draw that comes after it."""
    found = []
    for seed in range(2 * count):
        torch.manual_seed(seed)
        try:
            item = make(seed % count)
        except ValueError:  # a side has shrunk to nothing
            item = None
        found.append((item, float(torch.rand(1))))
    return found


def shortcut(dataset, **options):
    clock.begin_epoch()
    return TorchJob(DataLoader(dataset), Options(**options)).make_item


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("pipeline", [pytest.param("training", marks=pytest.mark.core), *list(PIPELINES)[1:]])
def test_odd_images_come_out_as_in_stock(pipeline, version, odd, files, tmp_path):
    dataset = folder_of([files[0], *odd], PIPELINES[pipeline](version), version, target_transform=str)
    stock = outcomes(dataset.__getitem__, len(dataset))
    assert_same(outcomes(shortcut(dataset, cache_images=tmp_path), len(dataset)), stock)
    fast = outcomes(shortcut(dataset, fast_images=True), len(dataset))
    assert_same(outcomes(shortcut(dataset, fast_images=True, cache_images=tmp_path), len(dataset)), fast)
    assert sum(item is not None for item, _ in fast) >= 2 * (len(odd) - 1)
    for (item, draw), (expected, expected_draw) in zip(fast, stock):
        assert draw == expected_draw and (item is None) == (expected is None)
        if item:
            assert (item[1], item[0].dtype, item[0].shape) == (expected[1], expected[0].dtype, expected[0].shape)
            assert item[0].is_contiguous() and decibels(255 * item[0], 255 * expected[0]) >= 38


def test_a_large_photo_is_decoded_smaller(files, tmp_path):
    Image.open(files[0]).resize((2000, 1500)).save(large := tmp_path / "large.jpg")
    dataset = folder_of([files[0], large], [v1.Resize(100), v1.PILToTensor()])
    image, _ = shortcut(dataset, fast_images=True, cache_images=tmp_path)(1)
    assert decibels(image, dataset[1][0]) >= 38 and Store(tmp_path).usage()[1] < 2000 * 1500 * 3 / 10


@pytest.mark.parametrize("strategy", WORKERS)
def test_every_strategy_gives_the_same_pixels(strategy, files, witness, tmp_path):
    dataset = Subset(Subset(folder_of(files, [*PIPELINES["training"](v1), witness]), range(47, -1, -1)), range(40))

    def run(strategy, **options):
        torch.manual_seed(0)
        batches = list(started(WinTorchDL(dataset, 4, shuffle=True, num_workers=2, strategy=strategy, **options)))
        witness.confirm(strategy)
        return batches

    fast, stock = run("serial", fast_images=True), run("serial")
    assert_same([labels for _, labels in fast], [labels for _, labels in stock])
    assert all(decibels(255 * ours[0], 255 * theirs[0]) >= 38 for ours, theirs in zip(fast, stock))
    assert_same(run(strategy, fast_images=True, cache_images=tmp_path), fast)
    assert Store(tmp_path).usage()[0] == 40


class WithPaths(ImageFolder):
    def __getitem__(self, index):
        return *super().__getitem__(index), self.samples[index][0]


def steps(*first):
    return v1.Compose([*first, v1.Resize((16, 16)), v1.ToTensor()])


class Own:
    def __init__(self, files, make):
        self.files, self.make = files, make

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.make(self.files[index])


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, files):
        self.files = files

    def __iter__(self):
        return map(small, self.files)


def small(path):
    return np.array(Image.open(path).convert("RGB").resize((110, 100)))


@pytest.mark.parametrize(
    "make",
    [
        lambda files: Own(files, small),
        Stream,
        lambda files: Subset(WithPaths(files[0].parent.parent, v1.Compose([v1.Resize((110, 100)), np.array])), [0, 1]),
    ],
)
def test_both_options_serve_any_dataset(make, files):
    dataset = make(files[:2])
    stock = list(DataLoader(dataset))
    loader = WinTorchDL(dataset, num_workers=0, cache_images=True)
    assert_same(list(loader), stock)
    with mock.patch.object(Image, "_getdecoder", wraps=Image._getdecoder) as decoder:
        assert_same(list(loader), stock)
    assert Store().usage()[0] == 2 and "jpeg" not in [call.args[1] for call in decoder.call_args_list]
    with mock.patch.object(views, "resize", wraps=views.resize) as resize:
        for ours, theirs in zip(WinTorchDL(dataset, num_workers=0, fast_images=True), stock):
            assert decibels(ours[0], theirs[0]) >= 38
    assert resize.call_count == 2


@pytest.mark.parametrize(
    "make, option, why",
    [
        (str, "cache_images", "read a JPEG"),
        (str, "fast_images", "resized a JPEG"),
        (lambda path: np.array(Image.open(path).rotate(3).resize((9, 9))), "fast_images", "resized a JPEG"),
        (lambda path: np.array(Image.open(path).resize((9, 9), Image.NEAREST)), "fast_images", "resized a JPEG"),
    ],
)
def test_an_option_without_effect_changes_nothing_and_says_so_once(make, option, why, files):
    dataset = Own(files[:4], make)
    loader = WinTorchDL(dataset, 2, num_workers=0, **{option: True})
    with pytest.warns(RuntimeWarning, match=f"{option} has no effect, since none of the 4 items .*{why}") as caught:
        assert_same([list(loader), list(loader)], 2 * [list(DataLoader(dataset, 2))])
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:fast_images has no effect")
@pytest.mark.parametrize(
    "target, patch",
    [
        ("torchvision.datasets.folder.pil_loader", lambda path: Image.open(path).rotate(5)),
        ("torchvision.transforms.functional.to_tensor", lambda image: torch.ones(3, 16, 16)),
        ("torchvision.transforms.functional.resize", lambda image, size, *rest: image.crop((9, 9, 25, 25)).copy()),
        ("PIL.Image.Image.resize", lambda image, size, *rest: image.crop((9, 9, 25, 25))),
    ],
)
def test_a_patched_library_runs_as_it_is(target, patch, files):
    dataset = folder_of(files[:2], [steps()])
    shortcut(dataset, fast_images=True)(0)
    with mock.patch(target, patch):
        assert_same(list(WinTorchDL(dataset, num_workers=0, fast_images=True)), list(DataLoader(dataset)))


def test_a_shortcut_that_goes_wrong_isnt_taken(files, monkeypatch):
    assert any_dataset._wrap_pillow()
    monkeypatch.setattr(views.View, "cropped", lambda view, box: view)
    monkeypatch.setattr(any_dataset, "_wrap_pillow", any_dataset._agrees_with_pillow)
    dataset = folder_of(files[:2], [steps()])
    with pytest.warns(RuntimeWarning, match="fast_images has no effect"):
        assert_same(list(WinTorchDL(dataset, num_workers=0, fast_images=True)), list(DataLoader(dataset)))


@pytest.mark.filterwarnings("ignore:fast_images has no effect")
def test_a_cached_function_and_other_code_get_stocks_pixels(files, tmp_path):
    Image.open(files[0]).resize((1200, 900)).save(large := tmp_path / "large.jpg")
    expected = small(large)
    assert not np.array_equal(shortcut(Own([large], small), fast_images=True)(0), expected)
    assert np.array_equal(shortcut(Own([large], cached(small)), fast_images=True)(0), expected)
    assert np.array_equal(small(large), expected)


def test_an_items_temporary_file_isnt_stored(files, tmp_path):
    def by_way_of_a_file(path):
        return small(shutil.copy(path, tmp_path / "temporary.jpg"))

    make = shortcut(Own(files, by_way_of_a_file), cache_images=True)
    time.sleep(0.02)  # a file's clock may lag by that much
    assert all(np.array_equal(make(index), small(files[index])) for index in range(3))
    assert Store().usage()[0] == 0


@pytest.mark.core
@pytest.mark.parametrize("flags", [1, 0, -1, 17], ids=["colour", "grey", "unchanged", "reduced"])
def test_opencv_gets_its_own_pixels_from_the_store(flags, odd, files, tmp_path):
    cv2 = pytest.importorskip("cv2")
    paths = [shutil.copy(path, tmp_path / f"{number}{path.suffix}") for number, path in enumerate([files[0], *odd])]
    paths = [*map(str, paths), __file__]

    def read(path):
        return cv2.imread(path, flags=flags), cv2.imdecode(np.fromfile(path, np.uint8), flags)

    dataset = Own(paths, read)
    make = shortcut(dataset, cache_images=True)
    stock = list(map(read, paths))
    for _ in range(3):
        found = list(map(make, range(len(paths))))
        assert_same(found, stock)
        for image in found[0]:
            assert image.flags.owndata and image.flags.c_contiguous
            image[:] = 0
    assert Store().usage()[0] == sum(image is not None for pair in stock for image in pair)
    shutil.copy(files[-1], paths[0])
    assert_same(make(0), read(paths[0]))
    assert inspect.isbuiltin(cv2.imread) and type(cv2.imread) is type(len)


def test_what_opencv_has_just_compressed_isnt_stored(files):
    cv2 = pytest.importorskip("cv2")
    dataset = Own(files, lambda path: cv2.imdecode(cv2.imencode(".jpg", cv2.imread(str(path)))[1], 1))
    assert_same(shortcut(dataset, cache_images=True)(0), dataset[0])
    assert Store().usage()[0] == 1


def test_a_loader_function_that_a_worker_sets_is_used(files):
    def turn(worker):
        torch.utils.data.get_worker_info().dataset.loader = lambda path: Image.open(path).rotate(90)

    dataset = folder_of(files[:2], [steps()])
    ours = list(WinTorchDL(dataset, num_workers=1, worker_init_fn=turn, cache_images=True))
    dataset.loader = lambda path: Image.open(path).rotate(90)
    assert_same(ours, list(DataLoader(dataset)))


def test_a_broken_or_changed_file_is_noticed(files, tmp_path):
    dataset = folder_of(files[:2], [steps()])
    dataset.samples[1] = shutil.copy(files[1], tmp_path / "copy.jpg"), 1
    loader = WinTorchDL(dataset, num_workers=0, cache_images=True, skip_errors=1)
    list(loader)
    shutil.copy(files[-1], tmp_path / "copy.jpg")
    assert_same(list(loader), list(DataLoader(dataset)))
    os.truncate(tmp_path / "copy.jpg", 900)
    with pytest.warns(RuntimeWarning, match="left out: 1"):
        assert len(list(loader)) == 1 and loader.skipped[0].unreadable


SCRIPT = """
import sys, torch
from torchvision import datasets, transforms
from winloaders.images import resizing

dataset = datasets.ImageFolder(sys.argv[1], transforms.Compose([transforms.Resize((40, 40)), transforms.ToTensor()]))
images, _ = next(iter(torch.utils.data.DataLoader(dataset, 4)))
assert 0 < (images[0] - dataset[0][0]).abs().mean() < 0.01
assert "fastai" not in sys.modules and not resizing.HAS_VECTORS
"""


@pytest.mark.program
def test_run_has_a_flag_for_each_option_and_needs_no_avx2(files, tmp_path):
    (photos := tmp_path / "photos").joinpath("large").mkdir(parents=True)
    for number in range(4):
        Image.open(files[number]).resize((1000, 750)).save(photos / "large" / f"{number}.jpg")
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = "-m", "winloaders", "run", "--fast-images", "--cache-images", script, photos
    result = run_python(*command, env={**os.environ, "ATEN_CPU_CAPABILITY": "default"})
    assert "no effect" not in result.stderr and Store().usage()[0] >= 4


@pytest.mark.filterwarnings("ignore:cache_images has no effect")
def test_a_cached_function_still_follows_the_file_that_opencv_reads(files, tmp_path):
    cv2 = pytest.importorskip("cv2")
    path = str(shutil.copy(files[0], tmp_path / "photo.jpg"))
    make = shortcut(Own(["photo"], cached(lambda name: cv2.imread(f"{tmp_path}/{name}.jpg"))), cache_images=True)
    assert_same([make(0), make(0)], 2 * [cv2.imread(path)])
    assert Store().groups()
    shutil.copy(files[-1], path)
    assert_same(make(0), cv2.imread(path))
