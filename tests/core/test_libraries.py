"""Real libraries that keep native objects and generators of their own."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import Items, assert_same, started

import winloaders
from winloaders import WinTorchDL


@pytest.mark.slow
def test_a_real_tokenizer_loads_in_spawned_workers(witness):
    tokenizers = pytest.importorskip("tokenizers")
    from huggingface_hub import hf_hub_download

    try:
        tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    except Exception as error:
        pytest.skip(f"the tokenizer couldn't be downloaded: {error}")
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # needed from 1.0 on
    data = Items(lambda index: witness(tokenizer.encode(f"Photo number {index} shows a tulip.").ids))
    dl = started(WinTorchDL(data, 4, collate_fn=list, strategy="spawn", num_workers=2))
    assert [ids for batch in dl for ids in batch] == [data[index] for index in range(64)]
    witness.confirm("spawn")


@pytest.mark.slow
def test_an_albumentations_pipeline_never_repeats_itself(witness, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    albumentations = pytest.importorskip("albumentations")
    augment = albumentations.Compose([albumentations.RandomCrop(2, 2), albumentations.HorizontalFlip()])
    pixels = np.arange(512 * 512, dtype=np.float32).reshape(512, 512, 1)

    def make(index):
        return witness({name: part.copy() for name, part in augment(image=pixels, mask=pixels).items()})

    def run(strategy):
        augment.set_random_seed(0)
        dl = started(WinTorchDL(Items(make, 32), 4, strategy=strategy, num_workers=2))
        batches = [*dl, *dl]
        witness.confirm(strategy)
        return batches

    batches = run("spawn")
    assert all(torch.equal(batch["image"], batch["mask"]) for batch in batches)
    assert torch.cat([batch["image"][:, 0, 0] for batch in batches]).unique().numel() == 64
    for strategy in ("serial", "threads"):
        assert_same(run(strategy), batches)


@pytest.mark.slow
def test_paths_and_images_are_the_same_in_a_worker_without_fastai(witness):
    importlib.import_module("fastai.vision.all")  # it patches both classes
    winloaders.shutdown()
    data = Items(lambda index: witness((Path(f"{index}.jpg"), Image.new("L", (2, 2), index))))
    batches = list(started(WinTorchDL(data, 4, collate_fn=list, strategy="spawn", num_workers=1)))
    assert [(path.name, image.getpixel((0, 0))) for batch in batches for path, image in batch] == [
        (f"{n}.jpg", n) for n in range(64)
    ]
    witness.confirm("spawn")
