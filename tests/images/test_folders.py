"""The image options for plain torch. The dataset's own `__getitem__` is the reference."""

import os
import shutil
from unittest import mock

import pytest
import torch
from PIL import Image
from support import WORKERS, assert_same, decibels, run_python, started
from torch.utils.data import DataLoader, Subset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from winloaders import WinTorchDL
from winloaders.cache.store import Store
from winloaders.for_torch.job import TorchJob
from winloaders.images import image_folder as folders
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
    job = TorchJob(DataLoader(dataset), options := Options(**options))
    assert not job.images.problems(options)
    return job.make_item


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


def hooked(step):
    step.register_forward_hook(lambda module, inputs, image: image.rotate(90))
    return step


def steps(*first):
    return v1.Compose([*first, v1.Resize((16, 16)), v1.ToTensor()])


@pytest.mark.parametrize(
    "make, why",
    [
        (lambda photos: range(4), "isn't torchvision's ImageFolder"),
        (lambda photos: WithPaths(photos, steps()), "WithPaths has its own way"),
        (lambda photos: ImageFolder(photos, steps(), loader=lambda path: Image.open(path)), "its own loader"),
        (lambda photos: ImageFolder(photos, steps(v1.Grayscale())), "the first transform isn't"),
        (lambda photos: ImageFolder(photos, steps(hooked(v1.Resize(32)))), "the first transform isn't"),
    ],
)
def test_an_unknown_pipeline_is_left_as_it_is_and_told_why_once(make, why, photos):
    dataset = Subset(make(photos), range(4))
    loader = WinTorchDL(dataset, 2, num_workers=0, fast_images=True)
    with pytest.warns(RuntimeWarning, match=f"fast_images has no effect, since .*{why}") as caught:
        assert_same([list(loader), list(loader)], 2 * [list(DataLoader(dataset, 2))])
    assert len(caught) == 1


@pytest.mark.parametrize(
    "target, patch",
    [
        ("torchvision.datasets.folder.pil_loader", lambda path: Image.open(path).rotate(5)),
        ("torchvision.transforms.functional.to_tensor", lambda image: torch.ones(3, 16, 16)),
        ("torchvision.transforms.functional.resize", lambda image, size, *rest: image.crop((9, 9, 25, 25)).copy()),
    ],
)
def test_a_patched_torchvision_runs_as_it_is(target, patch, files):
    dataset = folder_of(files[:2], [steps()])
    with mock.patch(target, patch), pytest.warns(RuntimeWarning, match="_images has no effect"):
        assert_same(list(WinTorchDL(dataset, num_workers=0, fast_images=True)), list(DataLoader(dataset)))


def test_a_shortcut_that_goes_wrong_isnt_taken(files, monkeypatch):
    monkeypatch.setattr(folders, "_through_known_steps", lambda pixels, steps: steps.clear() or torch.zeros(3, 16, 16))
    dataset = folder_of(files[:2], [steps()])
    with pytest.warns(RuntimeWarning, match="a way that we don't know"):
        assert_same(list(WinTorchDL(dataset, num_workers=0, fast_images=True)), list(DataLoader(dataset)))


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
def test_run_has_a_flag_for_each_option_and_needs_no_avx2(photos, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = "-m", "winloaders", "run", "--fast-images", "--cache-images", script, photos
    result = run_python(*command, env={**os.environ, "ATEN_CPU_CAPABILITY": "default"})
    assert "no effect" not in result.stderr and Store().usage()[0] >= 4
