"""The suites for `fast_images` and `cache_images`."""

import importlib.util
import math
import os
import random
import shutil
import statistics
from argparse import Namespace
from functools import partial
from itertools import product
from typing import Any

import contenders
import decoders
import torch
import workloads
from fastai.vision.all import ConvLayer, DataLoaders, Learner, Resize, accuracy, get_image_files, set_seed
from measure import Tables, epochs, interleaved, items_per_second, seconds, summary
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from winloaders import WinDataLoaders, WinDL, WinTorchDL
from winloaders.cache.store import Store

WORKLOADS = ("photos", "large_photos")


def _spawned(loader: Any, workers: int, **options: Any) -> Any:
    made = WinDL.from_dl(loader, strategy="spawn", num_workers=workers, **options)
    made.start_workers()
    return made


def _rows(cache: str) -> dict[str, contenders.Contender]:
    stock = contenders.available()
    return {
        **{name: stock[name] for name in ("stock fork", "stock serial") if name in stock},
        "torchvision": decoders.Torchvision,
        **({"spdl ffmpeg": decoders.SpdlFfmpeg} if importlib.util.find_spec("spdl") and shutil.which("ffmpeg") else {}),
        **{name: stock[name] for name in ("threads", "auto")},
        "spawn": _spawned,
        "spawn, cache_images": partial(_spawned, cache_images=cache),
        "spawn, fast_images": partial(_spawned, fast_images=True),
        "spawn, both": partial(_spawned, fast_images=True, cache_images=cache),
    }


def _in_bytes(loader: Any) -> Any:
    """Without the batch transforms, which run on the GPU where there is one."""
    return loader.new(after_batch=[])


def _compare(title: str, loader: Any, rows: dict[str, contenders.Contender], given: Namespace) -> Tables:
    loaders = {row: make(loader, given.workers) for row, make in rows.items() if row in (given.rows or [row])}
    speeds, cpu = epochs(loaders, given.repeats)
    yield f"{title}, items/s", speeds
    yield f"{title}, ms of the main process's CPU a batch", cpu


def images(given: Namespace, source: workloads.Source) -> Tables:
    """The options and the peers' own decoders, from the second epoch on."""
    for name in (name for name in WORKLOADS if name in given.workloads):
        loader = _in_bytes(workloads.ALL[name](source).train)
        yield from _compare(f"{name} by image option", loader, _rows(str(source.scratch)), given)


def validation(given: Namespace, source: workloads.Source) -> Tables:
    """The same for a validation set."""
    files, rows = source.files(source.count(1536)), _rows(str(source.scratch))
    loader = _in_bytes(workloads.images(files, bs=workloads.PHOTO_BATCH).test_dl(files, with_labels=True))
    rows = {row: rows[row] for row in ("stock fork", "torchvision", "spawn, both") if row in rows}
    yield from _compare("a validation set", loader, rows, given)


def _torch_loader(dataset: Any, workers: int, batch_size: int = workloads.PHOTO_BATCH, **options: Any) -> Any:
    keywords = {"batch_size": batch_size, "shuffle": True, "num_workers": workers}
    if not options:
        return torch.utils.data.DataLoader(dataset, **keywords, persistent_workers=True)
    made = WinTorchDL(dataset, **keywords, **options)
    made.start_workers()
    return made


def folders(given: Namespace, source: workloads.Source) -> Tables:
    """Plain torch on an `ImageFolder`, with each version of torchvision's transforms."""
    spawned = partial(_torch_loader, strategy="spawn")
    rows = {
        "stock persistent": _torch_loader,
        "torchvision": lambda dataset, workers: _torch_loader(decoders.native_folder(dataset), workers),
        "spawn": spawned,
        "spawn, fast_images": partial(spawned, fast_images=True),
        "spawn, both": partial(spawned, fast_images=True, cache_images=source.scratch),
    }
    for version in "v1", "v2":
        yield from _compare(f"an ImageFolder with {version}", workloads.image_folder(source, version), rows, given)


def own_datasets(given: Namespace, source: workloads.Source) -> Tables:
    """A user's own `__getitem__`, with Pillow and with OpenCV."""

    def rows(batch_size: int, **choices: dict[str, Any]) -> dict[str, contenders.Contender]:
        stock = partial(_torch_loader, batch_size=batch_size)
        ours = {f"spawn, {name}": partial(stock, strategy="spawn", **options) for name, options in choices.items()}
        return {"stock persistent": stock, **ours}

    fast, cache = {"fast_images": True}, {"cache_images": source.scratch}
    small = source.files(source.count(1536))
    large = (workloads.large_files(source) * 8)[: source.count(192, least=4)]
    for title, dataset, batch_size, choices in [
        ("12 megapixels", workloads.OwnPhotos(large), 16, {"fast_images": fast, "both": fast | cache}),
        ("small photos", workloads.OwnPhotos(small), 64, {"fast_images": fast, "both": fast | cache}),
        ("OpenCV", workloads.OpenCvPhotos(small), 64, {"cache_images": cache}),
    ]:
        yield next(_compare(f"an own dataset, {title}", dataset, rows(batch_size, **choices), given))


def awkward(given: Namespace, source: workloads.Source) -> Tables:
    """Images on which the options could lose."""
    rows = {row: make for row, make in _rows(str(source.scratch)).items() if row.startswith("spawn")}
    for name, dls in workloads.awkward_images(source):
        title, speeds = next(_compare(f"{name} images by option", _in_bytes(dls.train), rows, given))
        yield title, speeds


def filling(given: Namespace, source: workloads.Source) -> Tables:
    """An epoch that fills an empty cache, over files that are each met once."""
    for name in (name for name in WORKLOADS if name in given.workloads):
        stock = workloads.ALL[name](source)
        files = workloads.distinct([*stock.train.items, *stock.valid.items], source.scratch / f"distinct {name}")
        loader, store = workloads.images(files, bs=stock.train.bs).train, Store(source.scratch)

        def epoch(made: Any, store: Store = store) -> float:
            store.clear()
            getattr(os, "sync", tuple)()  # or this epoch would pay for the last one's files
            return seconds(partial(items_per_second, made))

        for fast in False, True:
            spawned = partial(_spawned, loader, given.workers, fast_images=fast)
            loaders = {"spawn": spawned(), "spawn, cache_images": spawned(cache_images=source.scratch)}
            for made in loaders.values():
                list(zip(range(2), made))
            trials = {row: partial(epoch, made) for row, made in loaders.items()}
            yield f"the epoch that fills the cache, {name}, fast_images={fast}, s", interleaved(trials, given.repeats)


def _folder_decibels(source: workloads.Source, version: str, count: int) -> list[float]:
    dataset = workloads.image_folder(source, version, count, normalize=False)
    runs = []
    for fast in False, True:
        torch.manual_seed(0)  # and each epoch ends before the next is seeded, so that both draw the same crops
        runs.append(list(WinTorchDL(dataset, num_workers=0, fast_images=fast)))
    return [_decibels(ours[0], stock[0]) for stock, ours in zip(*runs)]


def _decibels(ours: Any, stock: Any) -> float:
    return -10 * math.log10(max(float((ours - stock).square().mean()), 1e-10))


def _small_model(classes: int) -> nn.Module:
    body = [ConvLayer(inner, outer, stride=2) for inner, outer in ((3, 16), (16, 32), (32, 64))]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def quality(given: Namespace, source: workloads.Source) -> Tables:
    """How near `fast_images` stays to stock: in its pixels, and in what a small model learns."""
    files = list(get_image_files(source.folder))
    files = files[:: max(1, len(files) // source.count(len(files), least=16))]
    large = list(dict.fromkeys(workloads.large_photos(source).train.items))[:8]
    rows = {}
    for name, chosen, size in *(("photos", files, size) for size in (224, 104, 72, 50)), ("large_photos", large, 224):
        stock = workloads.images(chosen, bs=1, item_tfms=Resize(size)).test_dl(chosen)
        pairs = zip(stock, WinDL.from_dl(stock, num_workers=0, fast_images=True))
        rows[f"{name}, Resize({size})"] = summary([_decibels(ours[0], theirs[0]) for theirs, ours in pairs])
    for version in "v1", "v2":
        rows[f"an ImageFolder with {version}"] = summary(_folder_decibels(source, version, len(files)))
    yield "fast_images against stock's pixels, dB", rows

    def train(make: Any, fast: bool, seed: int) -> float:
        set_seed(seed)
        learn = Learner(make(fast), _small_model(classes), nn.CrossEntropyLoss(), metrics=accuracy)
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(source.count(15, least=1), 1e-2)
        return 100 * learn.recorder.values[-1][-1]

    def fastais(fast: bool) -> Any:
        stock = workloads.images(files, bs=min(32, len(files) // 4), item_tfms=Resize(64))
        return WinDataLoaders.from_dls(stock, num_workers=0, fast_images=fast, cache_images=source.scratch)

    def torchs(fast: bool) -> Any:
        whole = ImageFolder(
            source.folder, v2.Compose([v2.Resize((64, 64)), v2.PILToTensor(), v2.ToDtype(torch.float32, True)])
        )
        order = random.Random(0).sample(range(len(whole)), len(files))
        parts = (torch.utils.data.Subset(whole, part) for part in (order[len(order) // 5 :], order[: len(order) // 5]))
        options = {"num_workers": 0, "fast_images": fast, "cache_images": source.scratch}
        return DataLoaders(*(WinTorchDL(part, 32, shuffle=True, **options) for part in parts))

    classes, rows = len({file.parent for file in files}), {}
    for (library, make), fast in product({"fastai": fastais, "torch": torchs}.items(), (False, True)):
        scores = [train(make, fast, seed) for seed in range(3)]
        rows[f"{library}, fast_images={fast}"] = {**summary(scores), "median": statistics.mean(scores)}
    yield "a small model's mean accuracy over three seeds, %", rows
