"""The shortcuts for images. Stock fastai is the reference."""

import hashlib
import os
import pickle
import random
import shutil
from contextlib import nullcontext
from unittest import mock

import cloudpickle
import numpy as np
import pytest
import torch
from fastai.torch_core import TensorImage
from fastai.vision.all import (
    BBoxBlock,
    BBoxLblBlock,
    CategoryBlock,
    DataBlock,
    FlipItem,
    ImageBlock,
    Learner,
    MaskBlock,
    PILBase,
    PILImage,
    PILImageBW,
    PointBlock,
    RandomResizedCrop,
    Resize,
    SkipItemException,
    ToTensor,
    Transform,
    parent_label,
    set_seed,
)
from PIL import Image, ImageFile
from sklearn.datasets import load_sample_image
from support import STRATEGIES, WORKERS, assert_same, decibels, started
from torch import nn

import winloaders
from winloaders import AutoWorkersCallback, LoaderStatsCallback, WinDataLoaders, WinDL, WinImageDataLoaders
from winloaders.cache.store import Store
from winloaders.for_fastai.job import LoaderJob
from winloaders.images import decoding
from winloaders.images import fastai_image as photos
from winloaders.images import fastai_steps as images
from winloaders.options import Options

pytestmark = pytest.mark.fastai
CHINA = Image.fromarray(load_sample_image("china.jpg"))


def loaders(files, item_tfms, blocks=(ImageBlock, CategoryBlock), get_y=lambda file: "label", bs=1, **keywords):
    """All of `files` for training, and again for validation."""
    places = list(range(len(files)))
    block = DataBlock(blocks, get_y=get_y, item_tfms=item_tfms, splitter=lambda _: (places, places), **keywords)
    return block.dataloaders(files, bs=bs, num_workers=0, device="cpu")


def outcomes(make, loader, seeds=1):
    """Each item or its error, and the draw that comes after it."""
    loader.before_iter()
    found = []
    for seed in range(seeds * loader.n):
        random.seed(seed)
        try:
            item = make(seed % loader.n)
        except Exception as error:
            item = type(error), str(error)
        found.append((item, random.random()))
    return found


def shortcut(loader, **options):
    job = LoaderJob(loader, Options(**options))
    assert job.images, job.why_no_images
    return job.make_item


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("part", [photos.Photo, images._Finished])
def test_a_shortcut_that_goes_wrong_isnt_taken(part, fast, files, monkeypatch):
    monkeypatch.setattr(part, "as_tensor", lambda photo: TensorImage(torch.zeros(3, 32, 32).byte()))
    stock = loaders(files[:8], Resize(32), bs=4).valid
    with pytest.warns(RuntimeWarning, match="fast_images has no effect") if fast else nullcontext():
        assert_same(list(WinDL.from_dl(stock, num_workers=0, fast_images=fast)), list(stock))


RESIZERS = {
    "crop": lambda: Resize(32),
    "squish": lambda: Resize((24, 40), "squish"),
    **{mode: lambda mode=mode: Resize(32, "pad", mode) for mode in ("zeros", "border", "reflection")},
    "bicubic": lambda: Resize(40, resamples=(Image.BICUBIC, Image.NEAREST)),
    "lanczos": lambda: Resize(40, resamples=(Image.LANCZOS, Image.NEAREST)),
    "random": lambda: RandomResizedCrop(24, min_scale=0.5),
    "sometimes": lambda: Resize(32, p=0.5),
    "twice": lambda: [Resize(60), RandomResizedCrop(24)],
    "flipped first": lambda: [FlipItem(), Resize(32)],
    "none": lambda: [],
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [PILImage, PILImageBW])
@pytest.mark.parametrize("resizer", [pytest.param("crop", marks=pytest.mark.core), *list(RESIZERS)[1:]])
def test_odd_images_come_out_as_in_stock(resizer, kind, odd, tmp_path):
    for loader in loaders(odd, RESIZERS[resizer](), (ImageBlock(kind), CategoryBlock)):
        stock = outcomes(loader.do_item, loader, seeds=2)
        for options in {}, {"cache_images": tmp_path}:
            assert_same(ours := outcomes(shortcut(loader, **options), loader, seeds=2), stock)
            items = ([item for item, _ in run if torch.is_tensor(item[0])] for run in (ours, stock))
            strides = [[loader.do_batch([item, item])[0].stride() for item in run] for run in items]
            assert strides[0] == strides[1] and len(strides[0]) >= 2 * (len(odd) - 2)

        fast = outcomes(shortcut(loader, fast_images=True), loader, seeds=2)
        assert_same(outcomes(shortcut(loader, fast_images=True, cache_images=tmp_path), loader, seeds=2), fast)
        for (item, draw), (expected, expected_draw) in zip(fast, stock):
            assert draw == expected_draw and type(item[0]) is type(expected[0])
            assert decibels(item[0], expected[0]) >= 38 if torch.is_tensor(item[0]) else item == expected
    assert Store(tmp_path).usage()[0] >= len(odd)


@pytest.mark.parametrize("resizer", ["crop", "squish", "reflection", "random"])
def test_masks_points_and_boxes_dont_move(resizer, files, tmp_path):
    Image.open(files[0]).convert("L").point(lambda shade: shade // 64).save(mask := tmp_path / "mask.jpg")
    blocks = ImageBlock, MaskBlock(list("abcde")), PointBlock, BBoxBlock, BBoxLblBlock
    getters = [lambda _: mask, lambda _: [[30, 40]], lambda _: [[10, 20, 150, 130]], lambda _: ["rose"]]
    with mock.patch("fastai.vision.data.BBoxBlock.dls_kwargs", {}):
        dls = loaders([files[0]] * 4, RESIZERS[resizer](), blocks, getters, n_inp=1)
    for loader in dls:
        stock = outcomes(loader.do_item, loader)
        assert_same(outcomes(shortcut(loader, cache_images=tmp_path), loader), stock)
        for (item, _), (expected, _) in zip(outcomes(shortcut(loader, fast_images=True), loader), stock):
            assert_same(item[1:], expected[1:])
            assert 38 <= decibels(item[0], expected[0]) < 100
            assert_same(vars(item[2]), vars(expected[2]))


@pytest.mark.parametrize("grain, size", [(1, 100), (4, 124), (8, 124), (13, 100), (8, 50), (40, 124)])
def test_fine_detail_stays_within_38_decibels(grain, size, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (1600 // grain, 1900 // grain, 3), np.uint8)
    Image.fromarray(noise).resize((1900, 1600), Image.BICUBIC).save(file := tmp_path / "lawn.jpg", quality=90)
    loader = loaders([file], Resize(size)).train
    [(ours, _)], [(stock, _)] = (
        outcomes(make, loader) for make in (shortcut(loader, fast_images=True), loader.do_item)
    )
    assert decibels(ours[0], stock[0]) >= 38
    assert decoding.read(file, "RGB", decoding.Shrinking((size, size))).reduction >= 4


def test_a_second_image_of_another_size_gets_the_first_ones_box_as_in_stock(files, tmp_path):
    CHINA.save(other := tmp_path / "other.jpg")
    loader = loaders(files[:4], RandomResizedCrop(16, min_scale=0.9), (ImageBlock, ImageBlock), lambda _: other).train
    stock = outcomes(loader.do_item, loader)
    assert_same(outcomes(shortcut(loader), loader), stock)
    for (item, _), (expected, _) in zip(outcomes(shortcut(loader, fast_images=True), loader), stock):
        assert decibels(item[1], expected[1]) >= 38


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("kind", [PILImage, PILImageBW])
@pytest.mark.parametrize("order", [0, 2, 9])
def test_an_unknown_transform_sees_what_it_sees_in_stock(order, kind, odd, tmp_path):
    seen = []

    def look(image: PILBase):
        seen.append((type(image), image.mode, image.size, image.tobytes(), repr(image.info), sorted(vars(image))))
        image.load()[0, 0] = 0  # which mustn't reach the cache or the file
        return image

    steps = [Transform(look, order=order), RandomResizedCrop(24)]
    loader = loaders(odd, steps, (ImageBlock(kind), CategoryBlock)).train
    runs = []
    for make in loader.do_item, shortcut(loader), *[shortcut(loader, cache_images=tmp_path)] * 2:
        seen.clear()
        runs.append((outcomes(make, loader), seen[:]))
        assert_same(runs[-1], runs[0])
    assert bool(seen) == (order < ToTensor.order)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("seer", ["a later step", "before_batch", "no collation"])
def test_an_item_that_anyone_sees_has_stocks_layout(seer, fast, files):
    steps = [Resize(128), *[Transform(lambda part: part, order=9)] * (seer == "a later step")]
    loader = loaders(files[:2], steps).valid
    loader = loader.new(**{"before_batch": {"before_batch": [list]}, "no collation": {"bs": None}}.get(seer, {}))
    ours, stock = (outcomes(make, loader)[0][0][0] for make in (shortcut(loader, fast_images=fast), loader.do_item))
    assert ours.stride() == stock.stride() and decibels(ours, stock) >= 38


@pytest.mark.core
def test_a_finished_image_is_right_where_a_step_holds_its_own_method(files, tmp_path):
    """As every random step of fastai 2.8.1 does."""
    valid = loaders(files[:2], Resize(33)).valid
    step = valid.after_item.fs[0]
    step.before_call = step.before_call
    stock = outcomes(valid.do_item, valid)
    step.pcts = 0, 0  # as training leaves it
    assert_same(outcomes(shortcut(valid, cache_images=tmp_path), valid), stock)
    assert Store(tmp_path).usage()[0] == len(stock)


@pytest.mark.slow
@pytest.mark.parametrize("fast", [False, True])
def test_only_what_draws_nothing_is_kept_finished(fast, files, tmp_path):
    """One store serves every pipeline in turn, and then again."""
    makers = [*RESIZERS.values(), lambda: Resize(33), lambda: RandomResizedCrop(24, val_xtra=0.5), lambda: Resize(128)]
    for loader in [loader for make in makers for loader in loaders(files[:2], make())] * 2:
        kept = outcomes(shortcut(loader, fast_images=fast, cache_images=tmp_path), loader, seeds=2)
        assert_same(kept, outcomes(shortcut(loader, fast_images=fast), loader, seeds=2))
    valid = loaders(files[:2], Resize(33)).valid
    valid.before_iter()
    make = shortcut(valid, fast_images=fast, cache_images=tmp_path)
    with mock.patch.object(photos, "resize", side_effect=AssertionError), mock.patch.object(decoding, "decode"):
        assert make(0)[0].shape == (3, 33, 33)
    with valid.dataset.set_split_idx(0):  # as `tta` does
        assert_same(outcomes(make, valid, seeds=2), outcomes(shortcut(valid, fast_images=fast), valid, seeds=2))


@pytest.mark.parametrize("add_na", [False, True])
def test_a_label_that_the_vocabulary_lacks_is_as_in_stock(add_na, files):
    labels = dict(zip(files, ["rose", "rose", np.str_("rose")]))
    loader = loaders(files[:3], Resize(8), (ImageBlock, CategoryBlock(add_na=add_na)), labels.get).train
    labels[files[1]] = "tulip"
    assert_same(ours := outcomes(shortcut(loader), loader), outcomes(loader.do_item, loader))
    assert (ours[1][0][0] is KeyError) != add_na


def test_one_batch_starts_no_workers_but_a_second_epoch_of_it_may(files):
    loader = WinDL.from_dl(loaders(files[:8], Resize(8), bs=8).valid, num_workers=2)
    with mock.patch("winloaders.core.workers.pool.Session.open", side_effect=AssertionError):
        first = list(loader)
    assert "one batch" in loader.plan.reason
    assert_same(list(loader), first)
    assert "one batch" not in loader.plan.reason


class Upright(PILImage):
    @classmethod
    def create(cls, file):
        return cls(super().create(file).rotate(90, expand=True))


class Blurred(Resize):
    def encodes(self, image: PILImage):
        return image.reduce(8).resize(self.size)


def test_subclasses_and_patches_run_as_in_stock(files, tmp_path):
    def same(loader):
        ours = LoaderJob(loader, Options(cache_images=tmp_path)).make_item
        assert_same(outcomes(ours, loader), stock := outcomes(loader.do_item, loader))
        assert not any(type(item[0]) is type for item, _ in stock)

    same(loaders(files[:3], Resize(16), (ImageBlock(Upright), CategoryBlock)).train)
    same(loaders(files[:3], Blurred(16)).train)
    same(loaders(files[:3], Resize(16, "squish", before_call=lambda item, split_idx: item[0].getpixel((0, 0)))).train)
    same(loader := loaders(files[:3], Resize(16)).train)
    opened = Image.open
    for target, patch in [
        ("fastai.vision.core.load_image", lambda file, mode: opened(file).convert(mode).rotate(5)),
        ("fastai.data.transforms.TensorCategory", lambda number: torch.tensor(number + 1)),
        ("fastai.vision.core.image2tensor", lambda image: torch.ones(3, 2, 2)),
        ("fastai.vision.augment.Resize.before_call", lambda self, item, split_idx: item[0].getpixel((0, 0))),
        ("PIL.Image.open", lambda file: opened(file).rotate(5)),
        ("PIL.Image.Image.resize", lambda image, size, resample: image.crop((0, 0, *size))),
        ("PIL.Image.Image._do_crop_pad", lambda image, *args, **keywords: image.reduce(9)),
    ]:
        with mock.patch(target, patch):
            same(loader)
    with mock.patch(target, patch), pytest.warns(RuntimeWarning, match="fast_images has no effect.*_do_crop_pad"):
        list(WinDL.from_dl(loader, num_workers=0, fast_images=True))


@pytest.mark.parametrize("fault", ["truncated", "empty", "oversized", "missing"])
@pytest.mark.parametrize("options", [{}, {"cache_images": True}, {"fast_images": True, "cache_images": True}], ids=len)
def test_a_bad_file_raises_as_in_stock_with_its_name(fault, options, files, tmp_path, monkeypatch):
    CHINA.save(bad := tmp_path / "bad photo.jpg")
    stock = loaders([files[0], bad], Resize(32)).valid
    list(ours := WinDL.from_dl(stock, num_workers=0, **options))
    if fault == "oversized":
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 130_000)
    elif fault == "missing":
        bad.unlink()
    else:
        os.truncate(bad, 9000 * (fault == "truncated"))
    errors = [pytest.raises((OSError, Image.DecompressionBombError), list, loader).value for loader in (stock, ours)]
    assert type(errors[1]) is type(errors[0]) and str(errors[1]).startswith(str(errors[0]))
    assert bad.name in f"{errors[1]} {getattr(errors[1], '__notes__', errors[1].__cause__)}"
    if fault == "truncated":
        with mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", True):
            assert len(list(ours)) == 2
        pytest.raises(OSError, list, ours)


@pytest.mark.slow
@pytest.mark.core
def test_every_strategy_gives_the_same_pixels_and_shares_the_cache(files, witness, tmp_path):
    def run(strategy, **options):
        set_seed(1)
        stock = loaders(files, [RandomResizedCrop(24, min_scale=0.7), witness], bs=4)
        batches = list(started(WinDL.from_dl(stock.train, strategy=strategy, num_workers=2, **options)))
        witness.confirm(strategy)
        return batches

    fast = run("serial", fast_images=True)
    assert not torch.equal(fast[0][0], run("serial")[0][0])
    for strategy in WORKERS:
        assert_same(run(strategy, fast_images=True), fast)
        assert_same(run(strategy, fast_images=True, cache_images=tmp_path / strategy), fast)
        with mock.patch.object(decoding, "decode", wraps=decoding.decode) as decode:
            assert_same(run("serial", fast_images=True, cache_images=tmp_path / strategy), fast)
        assert not any(call.args[0].filename for call in decode.call_args_list)  # only the shortcuts' own test photo


def test_threads_keep_the_shortcuts_under_a_lock(files):
    class Hashes(Transform):
        def encodes(self, image: PILImage):
            return image if hasher.digest_size else None

    hasher = hashlib.md5()  # which no thread can have a copy of
    stock = loaders(files, [Resize(24), Hashes(order=2)], bs=4).valid
    threads = WinDL.from_dl(stock, strategy="threads", num_workers=2, fast_images=True)
    assert_same(list(threads), list(WinDL.from_dl(stock, num_workers=0, fast_images=True)))
    assert "under a lock" in threads.plan.reason


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_changed_file_is_noticed_and_a_skipped_item_is_skipped(strategy, files, tmp_path):
    copies = [shutil.copy(file, tmp_path / f"{number}.jpg") for number, file in enumerate(files)]

    def label(file):
        if file == copies[30]:
            raise SkipItemException
        return "label"

    stock = loaders(copies, Resize(16), (ImageBlock, CategoryBlock(["label"])), label, bs=4).valid
    ours = started(WinDL.from_dl(stock, strategy=strategy, num_workers=2, cache_images=tmp_path))
    before = list(ours)
    shutil.copy(copies[0], copies[40])
    assert_same(after := list(ours), list(stock))
    assert not torch.equal(before[9][0], after[9][0]) and Store(tmp_path).usage()[0] == len(copies) - 1  # the skipped


def test_every_way_in_takes_the_options_and_exports_stay_stock(files):
    def build():
        return loaders(files[:8], Resize(24), bs=4)

    expected = list(WinDL.from_dl(build().valid, num_workers=0, fast_images=True))
    assert not torch.equal(expected[0][0], next(iter(build().valid))[0])
    options = {"num_workers": 0, "fast_images": True, "cache_images": True}
    dls = WinDataLoaders.from_dls(build(), **options)
    factory = WinImageDataLoaders.from_path_func(
        ".", files, parent_label, item_tfms=Resize(24), bs=4, device="cpu", **options
    )
    direct = WinDL(dls.valid_ds, bs=4, after_item=dls.after_item, after_batch=dls.after_batch, **options)
    learn = Learner(build(), nn.PReLU(), loss_func=lambda *_: torch.zeros(1), cbs=AutoWorkersCallback(**options))
    with learn.no_bar():
        firsts = [learn.get_preds(reorder=False)[0][:4]]
    firsts += [next(iter(loader))[0] for loader in (dls.valid, dls.valid.new(), factory.test_dl(files[:4]), direct)]
    try:
        winloaders.enable(**options)
        firsts.append(next(iter(build().valid))[0])
    finally:
        winloaders.disable()
    assert all(np.array_equal(first, expected[0][0]) for first in firsts) and Store().usage()[0] == 8
    assert b"winloaders" not in cloudpickle.dumps(dls)
    assert_same(list(pickle.loads(cloudpickle.dumps(dls)).valid), list(build().valid))


@pytest.mark.parametrize("name, value", [("fast_images", "yes"), ("cache_images", 1), ("cache_images", __file__)])
def test_a_wrong_value_is_refused(name, value):
    with pytest.raises(ValueError, match=f"{name}=.* is not valid"):
        WinDL(range(4), **{name: value})


def test_an_option_that_cant_work_says_so_once(files, monkeypatch):
    monkeypatch.setenv("WINLOADERS_CACHE_GB", "0")
    for loader, said in [
        (WinDL(range(4), num_workers=0, cache_images=True), "cache_images has no effect.*@cached"),
        (WinDL.from_dl(loaders(files[:2], Resize(8)).valid, num_workers=0, cache_images=True), "reached its limit"),
    ]:
        with pytest.warns(RuntimeWarning, match=said) as caught:
            assert_same(list(loader), list(loader))
        assert len(caught) == 1


@pytest.mark.parametrize(
    "size, given, advised", [(32, {}, "fast"), (224, {}, "cache"), (32, {"fast_images": True}, "cache")]
)
def test_the_stats_callback_names_the_option_that_would_help(size, given, advised, files, capsys, monkeypatch):
    monkeypatch.setattr("winloaders.profiling.callback.WAITING_SHARE", 0)
    dls = WinDataLoaders.from_dls(loaders(files[:8], Resize(size), bs=4), num_workers=0, **given)
    learn = Learner(
        dls, nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1)), cbs=LoaderStatsCallback()
    )
    with learn.no_bar():
        learn.fit(1)
    said = capsys.readouterr().out
    resizing = "Resize." in said and not given  # which the cache doesn't shorten
    assert f"Pass {'fast' if resizing else advised}_images=True" in said


def test_benchmark_workers_times_the_options_and_leaves_no_cache(files, capsys):
    table = WinDataLoaders.from_dls(loaders(files, Resize(32), bs=4)).benchmark_workers(["serial"], seconds=0.2)
    assert list(table.images.index) == ["neither", "fast_images", "cache_images", "both"] and table.images.min() > 0
    assert "With the image options" in capsys.readouterr().out and not Store().folder.exists()
