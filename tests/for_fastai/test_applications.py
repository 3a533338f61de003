"""Each of fastai's applications gives stock's batches, and trains."""

import inspect
import random
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.all import BaseTokenizer, TextDataLoaders
from fastai.vision import all as vision
from PIL import Image
from support import WINDOWS, assert_same, started
from torch import nn

import winloaders
from winloaders import WinDataLoaders, WinImageDataLoaders, WinTextDataLoaders

pytestmark = pytest.mark.fastai
SQUISH = vision.Resize(16, "squish")
WORDS = ["the", "a", "tulip", "rose", "grows", "wilts", "in", "near", "garden", "field"]


def sentences(count):
    draws = random.Random(0)
    texts = [" ".join(draws.choices(WORDS, k=draws.randint(3, 30))).capitalize() + "!" for _ in range(count)]
    return pd.DataFrame({"text": texts, "label": [len(text) % 2 for text in texts]})


def table():
    return pd.DataFrame({"kind": list("abcd") * 16, "size": np.arange(64.0), "sold": ["yes", "no"] * 32})


def pooled(outputs):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, outputs))


class Embed(nn.Embedding):
    def __init__(self, words, outputs, mean):
        super().__init__(words, outputs)
        self.mean = mean

    def forward(self, tokens):
        return super().forward(tokens).mean(1) if self.mean else super().forward(tokens)


def classification(files, folder):
    arguments = (folder, files, vision.parent_label)
    return (
        vision.ImageDataLoaders,
        "from_path_func",
        arguments,
        {"item_tfms": SQUISH},
        lambda dls: vision.Learner(dls, pooled(dls.c)),
    )


def multi_label(files, folder):
    frame = pd.DataFrame(
        {"name": [f"{file.parent.name}/{file.name}" for file in files], "tags": ["a b", "b", "c a"] * 16}
    )
    keywords = {"item_tfms": SQUISH, "label_delim": " "}
    return (
        vision.ImageDataLoaders,
        "from_df",
        (frame, files[0].parent.parent),
        keywords,
        lambda dls: vision.Learner(dls, pooled(3)),
    )


def segmentation(files, folder):
    for file in files:
        Image.open(file).convert("L").point(lambda shade: shade > 128).save(
            folder / f"{file.parent.name}{file.stem}.png"
        )
    arguments = (folder, files, lambda file: folder / f"{file.parent.name}{file.stem}.png")
    keywords = {"item_tfms": SQUISH, "codes": ["dark", "light"]}
    return (
        vision.SegmentationDataLoaders,
        "from_label_func",
        arguments,
        keywords,
        lambda dls: vision.Learner(dls, nn.Conv2d(3, 2, 1)),
    )


def boxes(files, folder):
    getters = [
        lambda file: [[1, 2, 30, 40]] * (1 + len(file.name) % 3),
        lambda file: ["petal"] * (1 + len(file.name) % 3),
    ]
    block = vision.DataBlock(
        (vision.ImageBlock, vision.BBoxBlock, vision.BBoxLblBlock), get_y=getters, n_inp=1, item_tfms=SQUISH
    )

    def loss(guess, boxes, labels):
        return (guess - boxes[:, 0].as_subclass(type(guess))).pow(2).mean()

    return (
        vision.DataLoaders,
        "from_dblock",
        (block, files),
        {},
        lambda dls: vision.Learner(dls, pooled(4), loss_func=loss),
    )


def points(files, folder):
    block = vision.DataBlock(
        (vision.ImageBlock, vision.PointBlock), get_y=lambda file: torch.tensor([len(file.name), 9]), item_tfms=SQUISH
    )
    return vision.DataLoaders, "from_dblock", (block, files), {}, lambda dls: vision.Learner(dls, pooled(2))


def language_model(files, folder):
    keywords = {"is_lm": True, "seq_len": 8, "tok_tfm": BaseTokenizer()}
    return (
        TextDataLoaders,
        "from_df",
        (sentences(60),),
        keywords,
        lambda dls: vision.Learner(dls, Embed(len(dls.vocab), len(dls.vocab), False), vision.CrossEntropyLossFlat()),
    )


def text_classification(files, folder):
    keywords = {"tok_tfm": BaseTokenizer()} if WINDOWS else {}  # spaCy doesn't import under Wine
    return (
        TextDataLoaders,
        "from_df",
        (sentences(60),),
        keywords,
        lambda dls: vision.Learner(dls, Embed(len(dls.vocab[0]), 2, True)),
    )


def tabular(files, folder):
    keywords = {"procs": [Categorify, Normalize], "cat_names": ["kind"], "cont_names": ["size"], "y_names": "sold"}
    return TabularDataLoaders, "from_df", (table(),), keywords, lambda dls: tabular_learner(dls, layers=[4])


def collaborative(files, folder):
    ratings = table().assign(sold=np.arange(64.0) % 5)
    return CollabDataLoaders, "from_df", (ratings,), {}, lambda dls: collab_learner(dls, n_factors=2)


APPLICATIONS = [
    classification,
    multi_label,
    segmentation,
    boxes,
    points,
    language_model,
    text_classification,
    tabular,
    collaborative,
]


@pytest.mark.slow
@pytest.mark.parametrize("application", APPLICATIONS)
def test_batches_equal_stock_and_a_model_trains(application, files, tmp_path, witness, one_thread):
    stock, factory, arguments, keywords, learner = application(files, tmp_path)
    splits = application not in (tabular, collaborative)

    def run(cls, **options):
        vision.set_seed(2)
        dls = getattr(cls, factory)(*arguments, **keywords, bs=4, **options)
        assert isinstance(dls, cls if options["num_workers"] else vision.DataLoaders)
        dls.add_tfms([vision.Transform(witness)], "after_item", 0)
        vision.set_seed(3)
        return dls, [list(loader) for loader in (started(dls) if options["num_workers"] else dls).loaders * 2]

    _, expected = run(stock, num_workers=0)
    for strategy in ("spawn", "threads"):
        dls, batches = run(getattr(winloaders, f"Win{stock.__name__}"), strategy=strategy, num_workers=2)
        assert_same(batches, expected)
        assert dls.train.plan.strategy == (strategy if splits else "serial")
        witness.confirm(dls.train.plan.strategy)
    learn = learner(dls)
    before = [parameter.clone() for parameter in learn.model.parameters()]
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    assert np.isfinite(learn.final_record[1]) and not all(map(torch.equal, before, learn.model.parameters()))


STOCK = [
    vision.DataLoaders,
    vision.ImageDataLoaders,
    vision.SegmentationDataLoaders,
    TextDataLoaders,
    TabularDataLoaders,
    CollabDataLoaders,
]


@pytest.mark.parametrize("stock", STOCK)
def test_every_factory_shows_fastais_signature_and_our_options(stock):
    for name in (name for name in dir(stock) if name.startswith("from_")):
        ours = inspect.signature(getattr(getattr(winloaders, f"Win{stock.__name__}"), name)).parameters
        assert ours.keys() == {
            *inspect.signature(getattr(stock, name)).parameters,
            "skip_errors",
            "idle_minutes",
            "strategy",
            "num_workers",
            "fallback",
            "timeout",
            "fast_images",
            "cache_images",
        }


def test_the_other_image_factories(photos, files, tmp_path, one_thread):
    (tmp_path / "labels.csv").write_text("name,label\n" + "".join(f"{file},{file.parent.name}\n" for file in files))
    calls = {
        "from_folder": ((photos,), {"valid_pct": 0.1}),
        "from_name_func": ((".", files, len), {}),
        "from_name_re": ((".", files, r"\.(\w+)$"), {}),
        "from_path_re": ((".", files, r"/(\w+)/[^/]+$"), {}),
        "from_lists": ((".", files, [float(n) for n in range(48)]), {}),
        **({} if WINDOWS else {"from_csv": (("/", tmp_path / "labels.csv"), {})}),
    }
    for name, (arguments, keywords) in calls.items():
        batches = []
        for cls, options in (
            (vision.ImageDataLoaders, {"num_workers": 0}),
            (WinImageDataLoaders, {"strategy": "threads"}),
        ):
            vision.set_seed(0)
            dls = getattr(cls, name)(*arguments, **keywords, item_tfms=SQUISH, bs=4, **options)
            batches.append(list(dls.valid))
        assert_same(*batches)
        assert type(dls) is WinImageDataLoaders and dls.valid.plan.strategy == "threads"


@pytest.mark.core
def test_tokenizing_a_folder_gives_stocks_vocabulary(tmp_path, monkeypatch, witness):
    from fastai.text import core

    class Watched(BaseTokenizer):
        def __call__(self, texts):
            return witness(super().__call__(texts))

    for copy in ("stock", "ours"):
        for number, (text, label) in enumerate(sentences(300).to_numpy()):
            (tmp_path / copy / str(label)).mkdir(parents=True, exist_ok=True)
            (tmp_path / copy / str(label) / f"{number}.txt").write_text(text)
    keywords = {"valid_pct": 0.2, "seed": 0, "tok_tfm": Watched(), "bs": 4}
    function = core.parallel_tokenize
    ours = WinTextDataLoaders.from_folder(tmp_path / "ours", **keywords, strategy="threads", num_workers=2)
    assert core.parallel_tokenize is function and witness.confirm("threads")
    for module in core, sys.modules["fastcore.parallel"]:  # where stock asks, by fastai's version
        monkeypatch.setattr(module, "parallelable", lambda *arguments: False)
    stock = TextDataLoaders.from_folder(tmp_path / "stock", **keywords, num_workers=0)
    assert ours.vocab[0] == stock.vocab[0]
    for file in (tmp_path / "stock_tok").rglob("*.txt"):
        assert file.read_text() == (tmp_path / "ours_tok" / file.relative_to(tmp_path / "stock_tok")).read_text()


def test_converted_tabular_loaders_keep_their_own_test_dl():
    stock = TabularDataLoaders.from_df(
        table(), procs=[Categorify], cat_names=["kind"], cont_names=["size"], y_names="sold", bs=4
    )
    dls = WinDataLoaders.from_dls(stock)
    assert isinstance(dls, TabularDataLoaders)
    assert_same(list(dls.test_dl(table())), list(stock.test_dl(table())))
