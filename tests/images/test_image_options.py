"""What the image options take, and what they say where they can't help."""

import warnings

import pytest
from fastai.vision import all as vision
from photo_fits import photo_loaders
from support import assert_same

from winloaders.cache.store import Store
from winloaders.options import Options

pytestmark = pytest.mark.fastai


def test_fast_images_says_once_that_get_x_hinders_it(files):
    dls = photo_loaders(files, get_x=lambda file: vision.PILImage.create(file), num_workers=0, fast_images=True)
    with pytest.warns(RuntimeWarning, match="fast_images .*given a PILImage.*Have get_x return") as said:
        list(dls.train), list(dls.valid), list(dls.train)
    assert len(said) == 1


@pytest.mark.filterwarnings("error:cache_images")
def test_cache_images_serves_an_image_that_get_x_opens(files):
    dls = photo_loaders(files, get_x=lambda file: vision.PILImage.create(file), num_workers=0, cache_images=True)
    first = list(dls.valid)
    assert Store().usage()[0] == len(dls.valid_ds)
    assert_same(list(dls.valid), first)


@pytest.mark.parametrize("word", ["ram", "disk"])
def test_ultralytics_words_for_a_cache_mean_the_usual_place(word, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dls = photo_loaders(files, num_workers=0, cache_images=word)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        list(dls.valid)
    assert not list(tmp_path.iterdir()) and Store().usage()[0] == len(dls.valid_ds)
    assert Options(cache_images=f"./{word}").cache_images == str(tmp_path / word)
