"""`skip_errors`, on folders with broken downloads."""

import shutil
from itertools import islice

import pytest
import torch
from fastai.vision import all as vision
from PIL import Image
from support import PROCESSES, STRATEGIES, Items, assert_same, started, values
from torch import nn
from torch.utils.data import IterableDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from winloaders import AutoWorkersCallback, WinDL, WinImageDataLoaders, WinTorchDL, WorkerFallbackWarning

pytestmark = pytest.mark.fastai
BROKEN = {"0 empty.jpg", "4 page.jpg", "9 cut.jpg"}
left_out = pytest.mark.filterwarnings("ignore:Items that raised")


@pytest.fixture(scope="module")
def scraped(photos, tmp_path_factory):
    """96 files, of which three are broken. One of those comes first."""
    folder, files = tmp_path_factory.mktemp("scraped"), sorted(photos.rglob("*.jpg"))
    for number, file in enumerate(files[:93]):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        shutil.copy(file, folder / "ab"[number % 2] / f"{number + 1}.jpg")
    (folder / "a/0 empty.jpg").touch()
    (folder / "a/4 page.jpg").write_text("<html>404</html>")
    (folder / "b/9 cut.jpg").write_bytes(files[0].read_bytes()[:3000])
    return folder


def fastai_loaders(folder, splitter=lambda files: (list(range(len(files))), []), **options):
    vision.set_seed(0)
    blocks = vision.ImageBlock, vision.CategoryBlock
    block = vision.DataBlock(blocks, get_y=vision.parent_label, splitter=splitter, item_tfms=vision.Resize(16))
    return WinImageDataLoaders.from_dblock(block, sorted(folder.rglob("*.jpg")), bs=8, **options)


def torch_loader(folder, **options):
    torch.manual_seed(0)
    steps = v2.Compose([v2.RandomResizedCrop(16), v2.PILToTensor()])
    return WinTorchDL(ImageFolder(folder, steps), 8, shuffle=True, **options)


MAKERS = {"fastai": lambda folder, **options: fastai_loaders(folder, **options).train, "torch": torch_loader}


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("kind", MAKERS)
def test_broken_files_are_left_out_alike_under_every_strategy(kind, scraped):
    epochs = []
    for strategy in STRATEGIES:
        loader = started(MAKERS[kind](scraped, skip_errors=3, strategy=strategy, num_workers=2))
        with pytest.warns(RuntimeWarning, match="left out: 3, of which 3 with a broken file") as said:
            epochs.append([list(loader), list(loader)])
        assert len(said) == 1, [str(warning.message) for warning in said]
        assert [sum(len(labels) for _, labels in epoch) for epoch in epochs[-1]] == [93, 93]
        assert {item.file.name for item in loader.skipped if item.unreadable} == BROKEN
        assert loader.plan.strategy == strategy and bool(loader._planner.usage.from_workers) == (strategy != "serial")
        assert_same(epochs[-1], epochs[0])
        with pytest.raises(OSError, match="skip_errors=2 has left out that many"):
            list(started(MAKERS[kind](scraped, skip_errors=2, strategy=strategy, num_workers=2)))


def test_it_is_off_by_default_and_the_error_for_a_broken_file_mentions_it(scraped):
    with pytest.raises(OSError, match="The file is broken.*skip_errors="):
        list(torch_loader(scraped, num_workers=0))
    with pytest.raises(ZeroDivisionError) as raised:
        list(WinTorchDL(Items(lambda index: 1 / 0), num_workers=0))
    assert not raised.match("item 0") or "skip_errors" not in str(getattr(raised.value, "__notes__", raised.value))


@left_out
def test_a_transforms_bug_doesnt_mark_the_photo(scraped):
    def load(path):
        with Image.open(path) as image:
            image.load()
        return 1 // (not path.endswith("11.jpg"))

    list(loader := WinTorchDL(ImageFolder(scraped, loader=load), 8, skip_errors=9, num_workers=0))
    [item] = [item for item in loader.skipped if not item.unreadable]
    assert item.file.name == "11.jpg" and item.error.startswith("ZeroDivisionError") and len(loader.skipped) == 4


def holes(index):
    if index in (8, 9, 10, 11, 20, 21, 22, 33):
        raise KeyError(index)
    return index + torch.rand(()) / 2


LOADERS = {
    "fastai": lambda **options: WinDL(Items(holes, 40), 4, skip_errors=8, **options),
    "torch": lambda **options: WinTorchDL(Items(holes, 40), 4, skip_errors=8, **options),
    "with state": lambda **options: WinTorchDL(Items(holes, 40), 4, skip_errors=8, worker_init_fn=abs, **options),
}


@pytest.mark.slow
@left_out
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("strategy", ["serial", PROCESSES[0]])
def test_a_batch_is_shortened_or_dropped_also_after_resuming(kind, strategy):
    def make():
        vision.set_seed(0)
        return started(LOADERS[kind](strategy=strategy, num_workers=2))

    whole = list(make())
    assert [batch.int().tolist() for batch in whole[2:5]] == [[12, 13, 14, 15], [16, 17, 18, 19], [23]]
    assert [len(batch) for batch in whole[5:]] == [4, 4, 3, 4]
    for cut in 2, 3, 6:
        list(islice(loader := make(), cut))
        (restored := make()).load_state_dict(loader.state_dict())
        assert_same(list(restored), whole[cut:])
        assert len(restored.skipped) == 8


@pytest.mark.slow
def test_what_only_a_worker_fails_at_isnt_left_out(witness):
    def make(index):
        assert index != 41 or torch.backends.cudnn.benchmark
        return index

    with torch.backends.cudnn.flags(benchmark=True), pytest.warns(WorkerFallbackWarning):
        loader = started(WinTorchDL(Items(make), 4, skip_errors=5, strategy="spawn", num_workers=2))
        assert values(loader) == list(range(64)) and loader.skipped == []


@pytest.mark.slow
@left_out
def test_a_fit_goes_on_and_predictions_never_skip(scraped):
    dls = fastai_loaders(scraped, vision.IndexSplitter(range(80, 96)), skip_errors=3, strategy="threads")
    layers = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(3), nn.Linear(3, 2)
    learn = vision.Learner(dls, nn.Sequential(*layers))
    learn.fit(2)
    assert {item.file.name for item in dls.skipped} == BROKEN and len(dls.valid.skipped) == 1
    for options in {}, {"dl": dls.valid, "reorder": False}:
        with pytest.raises(OSError, match="out of step"):
            learn.get_preds(**options)
    test = dls.test_dl([scraped / "a/1.jpg", scraped / "a/4 page.jpg"])
    pytest.raises(OSError, list, test)
    learn.dls = vision.DataLoaders(
        *(vision.TfmdDL(Items(lambda n: (holes(n)[None],) * 2, 40), 4, drop_last=True) for _ in "ab")
    )
    learn = vision.Learner(learn.dls, nn.BatchNorm1d(1), nn.MSELoss(), cbs=AutoWorkersCallback(skip_errors=8))
    learn.fit(1)
    assert len(learn.auto_workers.skipped) == 16


def test_where_it_cant_work_it_says_so():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    with pytest.warns(RuntimeWarning, match="skip_errors has no effect here. A stream"):
        assert values(WinTorchDL(Stream(), 2, skip_errors=1)) == [0, 1, 2, 3]
    for wrong in True, -1, 1.5:
        pytest.raises(ValueError, WinTorchDL, [1], skip_errors=wrong)
