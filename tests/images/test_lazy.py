"""A lazy image does what Pillow's does. The same code without the options is the reference."""

import copy
import io
import os
import pickle
import random
import shutil
import threading
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw, ImageFilter, ImageOps, PngImagePlugin
from support import decibels

from winloaders.core.job.clock import clock
from winloaders.images import lazy, loading
from winloaders.images.any_dataset import ImageShortcuts
from winloaders.images.whole_jpeg import is_whole
from winloaders.options import Options

MODES = {"1": "png", "L": "png", "P": "png", "RGB": "png", "RGBA": "png", "LA": "png", "I;16": "png", "I": "tif"}
MODES |= {"F": "tif", "CMYK": "jpg", "YCbCr": "tif", "LAB": "tif", "PA": "tif"}


@pytest.fixture(scope="module")
def images(odd, tmp_path_factory):
    """The odd images, one in every mode, and some that are damaged."""
    folder, photo = tmp_path_factory.mktemp("modes"), Image.open(odd[0].with_name("plain.jpg")).resize((90, 60))
    for number, (mode, suffix) in enumerate(MODES.items()):
        photo.convert("L" if mode == "I;16" else "RGB").convert(mode).save(folder / f"{number}.{suffix}")
    photo.save(folder / "see-through.png", transparency=(0, 0, 0))
    photo.save(folder / "rgb.webp")
    photo.save(folder / "moving.png", save_all=True, append_images=[photo.rotate(9)])
    photo.save(file := io.BytesIO(), "PNG")
    late = io.BytesIO()
    PngImagePlugin.putchunk(late, b"tEXt", b"after\0the pixels")
    (folder / "late text.png").write_bytes(file.getvalue()[:-12] + late.getvalue() + file.getvalue()[-12:])
    for name in "plain.jpg", "progressive.jpg", "alpha.png":
        data = odd[0].with_name(name).read_bytes()
        (folder / f"cut {name}").write_bytes(data[: len(data) // 2])
        (folder / f"marker {name}").write_bytes(data[:3000] + b"\xff\xc0\0\2" + data[3004:])
    clock.begin_epoch()
    return [*odd, *sorted(folder.iterdir())]


@pytest.fixture
def every_jpeg_is_put_off(monkeypatch):
    monkeypatch.setattr(loading, "LEAST_TO_PUT_OFF", 0)


def in_place(change):
    return lambda image: (change(image), image)[1]


def set_pixel(image):
    access = image.load()
    access[0, 0] = access[image.width - 1, 0]


def on_another_thread(image):
    found = []
    thread = threading.Thread(target=lambda: found.append(attempt(image.copy)))
    thread.start(), thread.join()
    return image if isinstance(found[0], str) else found[0]


sides, methods = st.integers(-3, 100), st.sampled_from([*Image.Transpose, 9, None])
boxes = st.tuples(st.integers(-1, 20), st.integers(0, 20), sides, sides) | st.just((0.5, 1, 20.5, 9))
modes = st.sampled_from(["RGB", "RGB", "L", "L", "RGBA", "P", "1", "F", None, "wrong"])


def call(name, *arguments):
    return st.tuples(*arguments).map(lambda values: lambda image: getattr(image, name)(*values))


def resizes(filters):
    return call("resize", st.tuples(sides, sides), st.sampled_from(filters))


EXACT = st.one_of(
    *(call("crop", boxes), call("transpose", methods), call("convert", modes)) * 2,
    resizes([Image.NEAREST, Image.LANCZOS, Image.BOX, 77]),
    st.sampled_from(
        [
            *(copy.copy, copy.deepcopy, lambda image: image.copy(), lambda image: pickle.loads(pickle.dumps(image))),
            *(ImageOps.exif_transpose, ImageOps.mirror, ImageOps.invert, on_another_thread),
            lambda image: image.rotate(30),
            lambda image: image.reduce(2),
            lambda image: image.filter(ImageFilter.BLUR),
            lambda image: image.split()[0],
            lambda image: Image.blend(image, image.transpose(0), 0.5),
            lambda image: Image.fromarray(np.array(image)),
            lambda image: image._new(image.im),
            lambda image: image.crop(bx=1),
            *map(in_place, [set_pixel, lambda image: image.load(), lambda image: image.close()]),
            in_place(lambda image: image.__exit__(None, None, None)),
            in_place(lambda image: image.seek(1)),
            in_place(lambda image: image.verify()),
            in_place(lambda image: image.draft("L", (20, 20))),
            in_place(lambda image: image.thumbnail((30, 30), Image.NEAREST)),
            in_place(lambda image: image.putalpha(9)),
            in_place(lambda image: image.paste(image.crop((0, 0, 2, 1)), (1, 0))),
            in_place(lambda image: image.info.update(transparency=0)),
            in_place(lambda image: ImageDraw.Draw(image).line((0, 0, 9, 9))),
            in_place(lambda image: image.save(io.BytesIO(), "TIFF")),
        ]
    ),
)


def attempt(work, *arguments):
    try:
        return work(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def described(image):
    """What can be seen without the pixels comes first, since it must be right while the image is lazy."""
    info = dict(image.info)
    if "icc_profile" in info:  # one that Pillow makes has the time in its header
        info["icc_profile"] = info["icc_profile"][36:]
    outside = type(image), image.mode, tuple(image.size), repr(sorted(info.items(), key=str)), image.format
    looks = np.array, lambda image: dict(image.getexif()), lambda image: image.getpalette(), lambda image: image.text
    seen = [attempt(look, image) for look in looks]
    if getattr(seen[0], "dtype", None) == np.dtype(object):  # with an older Pillow, numpy hides the error
        seen[0] = "no pixels"
    return *outside, *((part.dtype, part.shape, part.tobytes()) if hasattr(part, "dtype") else part for part in seen)


def follow(path, steps):
    """The errors and warnings of `steps`, and each image on the way as it is at the end."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)
        chain, errors = [Image.open(path)], []
        for step in steps:
            result = attempt(step, chain[-1])
            errors.append(result if isinstance(result, str) else None)
            chain += [] if isinstance(result, str) or result is chain[-1] else [result]
        found = errors, list(map(described, chain[::-1])), [str(warning.message) for warning in caught]
    chain[0].close()
    return found


@pytest.mark.usefixtures("every_jpeg_is_put_off")
@pytest.mark.parametrize("fast", [pytest.param(False, marks=pytest.mark.core), True])
def test_random_chains_of_operations_give_pillows_results_and_errors(fast, images, tmp_path):
    ours = ImageShortcuts(Options(fast_images=fast, cache_images=tmp_path))
    without_store = ImageShortcuts(Options(fast_images=True))

    @settings(max_examples=int(os.environ.get("WINLOADERS_TEST_CHAINS", 20)))
    @given(st.lists(EXACT if fast else EXACT | resizes([None, Image.BILINEAR]), min_size=1, max_size=6))
    def check(steps):
        for path in images:
            stock = follow(path, steps)
            assert ours.make(follow, path, steps) == stock, path.name
            assert not fast or without_store.make(follow, path, steps) == stock, path.name

    check()
    assert ours.tally.helped == {"cache_images"}


@pytest.fixture(scope="module")
def large(files, tmp_path_factory):
    path, exif = tmp_path_factory.mktemp("large") / "photo.jpg", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(files[0]).resize((1500, 1000)).save(path, exif=exif)
    clock.begin_epoch()
    return path


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(Image.Transpose), max_size=2),
    st.tuples(st.integers(0, 300), st.integers(0, 300), st.integers(700, 1000), st.integers(700, 1000)),
    st.tuples(st.integers(20, 200), st.integers(20, 200)),
    st.sampled_from(["RGB", "L"]),
)
def test_a_smooth_resize_after_any_turns_stays_within_the_bound(large, turns, box, size, mode):
    def make():
        with Image.open(large) as file:
            image = ImageOps.exif_transpose(file).convert(mode)
        for turn in turns:
            image = image.transpose(turn)
        return image.crop(box).resize(size)

    ours, stock = ImageShortcuts(Options(fast_images=True)).make(make), make()
    assert lazy.view_of(ours) and (ours.size, ours.mode, ours.info) == (stock.size, stock.mode, stock.info)
    assert decibels(np.array(ours), np.array(stock)) >= 38


@pytest.mark.core
def test_an_image_outlives_its_file_and_its_item(large, tmp_path):
    def make():
        with open(shutil.copy(large, tmp_path / "copy.jpg"), "rb") as file:
            image = Image.open(file).convert("RGB")
        os.remove(tmp_path / "copy.jpg")
        return image

    image = ImageShortcuts(Options(fast_images=True, cache_images=tmp_path)).make(make)
    assert lazy.view_of(image) and image == make()


@pytest.mark.parametrize("name", ["plain.jpg", "progressive.jpg", "grey.jpg"])
def test_a_jpeg_that_counts_as_whole_decodes(name, odd):
    original, draws, outcomes = odd[0].with_name(name).read_bytes(), random.Random(0), set()
    markers = [place for place, byte in enumerate(original[:-1]) if byte == 255 and original[place + 1]]
    for _ in range(400):
        data = bytearray(original)
        near_a_marker = min(draws.choice(markers) + draws.randrange(20), len(data) - 1)
        place = draws.choice([near_a_marker, draws.randrange(len(data))])
        data[place : place + draws.choice([1, 1, 2, len(data)])] = draws.choice([b"", b"\xff"]) + draws.randbytes(1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            file = attempt(Image.open, io.BytesIO(data))
        if not isinstance(file, str) and file.width * file.height < 10**7:
            outcomes.add((is_whole(bytes(data), file.size), not isinstance(attempt(file.load), str)))
    assert {(True, True), (False, False)} <= outcomes and (True, False) not in outcomes
