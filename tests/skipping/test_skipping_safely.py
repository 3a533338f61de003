"""`skip_errors` blames no healthy file, repeats no item, and keeps predictions and ranks in step."""

from contextlib import contextmanager

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from support import PROCESSES, Items, started, values
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DistributedSampler

from winloaders import WinTorchDL

pytestmark = pytest.mark.filterwarnings("ignore:Items that raised")


class Files:
    def __init__(self, files, read):
        self.files, self.read = files, read

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.read(self.files[index], index)


def blamed(files, read, **options):
    """The names of the files that are called unreadable, after an epoch in which at least one item raised."""
    loader = started(WinTorchDL(Files(files, read), 2, skip_errors=20, **{"num_workers": 0, **options}))
    list(loader)
    assert loader.skipped
    return {item.file.name for item in loader.skipped if item.unreadable}


def write_photo(file, cut=False):
    Image.effect_noise((200, 200), 50).save(file)
    if cut:
        file.write_bytes(file.read_bytes()[:3000])
    return file


@pytest.mark.parametrize("suffix", ["h5", "hdf", "bin", "mpg", "grib", "eps", "tif"])
def test_a_healthy_file_that_pillow_cant_decode_isnt_blamed_for_a_missing_label(suffix, tmp_path):
    with h5py.File(tmp_path / f"scans.{suffix}", "w") as file:
        file["x"] = np.ones(8)

    def read(path, index):
        with h5py.File(path) as file:
            return file["x"][index] + {0: 0}[index]

    assert blamed([tmp_path / f"scans.{suffix}"] * 4, read) == set()


def test_an_empty_label_file_isnt_blamed(tmp_path):
    (tmp_path / "background.txt").touch()
    assert blamed([tmp_path / "background.txt"], lambda path, _: path.read_text().split()[0]) == set()


def test_a_healthy_file_that_was_given_to_the_wrong_reader_isnt_blamed(tmp_path):
    with h5py.File(tmp_path / "scans.h5", "w"):
        pass
    np.save(tmp_path / "boxes.npy", np.array([{}, []], object))
    assert blamed([tmp_path / "scans.h5"], lambda path, _: np.array(Image.open(path))) == set()
    assert blamed([tmp_path / "boxes.npy"], lambda path, _: np.load(path)) == set()


def test_a_broken_photo_isnt_blamed_for_an_error_that_came_before_it_was_read(tmp_path):
    assert blamed([write_photo(tmp_path / "cut.jpg", cut=True)], lambda path, index: {}[index]) == set()


@pytest.mark.parametrize("strategy", ["serial", "threads", PROCESSES[0]])
def test_a_file_that_other_items_load_from_isnt_blamed(strategy, tmp_path):
    shared, own = (write_photo(tmp_path / name, cut=True) for name in ("shared.jpg", "own.jpg"))

    def read(path, index):
        with Image.open(path) as image:
            return image.width if index not in (2, 3) else np.array(image).max()

    files = [write_photo(tmp_path / "whole.jpg")] * 200
    files[2], files[3], files[150] = shared, own, shared
    assert blamed(files, read, strategy=strategy, num_workers=2) == {"own.jpg"}


def test_a_file_that_fails_only_once_isnt_blamed(tmp_path):
    def read(path, index):
        try:
            return np.array(Image.open(path))
        finally:
            write_photo(path)  # its download has finished

    assert blamed([write_photo(tmp_path / "late.jpg", cut=True)], read) == set()


def with_pillow(path):
    try:
        return np.array(Image.open(path))
    except OSError as error:
        raise RuntimeError(f"Bad sample {path}") from error


def with_opencv(path):
    cv2 = pytest.importorskip("cv2")
    return cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)


@pytest.mark.parametrize(
    "name, read",
    [("a.jpg", with_pillow), ("a.jpg", with_opencv), ("a.npy", np.load), ("a.h5", h5py.File)],
)
@pytest.mark.parametrize("contents", [b"", b"<html>Not found</html>"])
def test_a_broken_file_is_blamed_by_its_own_reader(name, read, contents, tmp_path):
    (tmp_path / name).write_bytes(contents)
    assert blamed([tmp_path / name], lambda path, _: read(path)) == {name}


def test_a_state_that_blames_a_healthy_file_isnt_believed(tmp_path):
    with h5py.File(tmp_path / "scans.h5", "w"):
        pass
    loader = WinTorchDL(Items(abs, 4), 2, skip_errors=1)
    loader.load_state_dict({**loader.state_dict(), "skipped": [(1, str(tmp_path / "scans.h5"), "KeyError: 1", True)]})
    assert [item.unreadable for item in loader.skipped] == [False]


def with_holes(*holes, count=12):
    return Items(lambda index: index if index not in holes else {}[index], count)


KINDS = [{"num_workers": 0}, {"strategy": PROCESSES[0], "num_workers": 2, "worker_init_fn": abs}]


@pytest.mark.parametrize("options", KINDS)
@pytest.mark.parametrize("drop_last", [False, True])
def test_an_item_that_is_left_alone_comes_once_or_is_dropped(drop_last, options):
    loader = WinTorchDL(with_holes(4, 5, 6, 8), 4, skip_errors=4, drop_last=drop_last, **options)
    assert values(loader) == [0, 1, 2, 3, *([] if drop_last else [7]), 9, 10, 11]


@contextmanager
def as_rank(rank):
    torch.distributed.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("options", KINDS)
@pytest.mark.parametrize("size, drop_last", [(1, False), (2, False), (2, True)])
def test_every_rank_takes_the_same_steps(size, drop_last, options):
    data, holes = with_holes(1, 3, 5, 11), {1, 3, 5, 11}
    for rank in 0, 1:
        with as_rank(rank):
            sampler = DistributedSampler(data, shuffle=False)
            loader = WinTorchDL(data, size, sampler=sampler, skip_errors=4, drop_last=drop_last, **options)
            batches = list(loader)
        assert len(batches) == 6 // size and all(len(batch) > drop_last for batch in batches)
        assert set(sampler) - holes <= set(values(batches)) <= set(range(12)) - holes


@pytest.mark.frameworks
def test_lightnings_and_hugging_faces_predictions_never_skip(tmp_path):
    import pytorch_lightning as lightning
    import transformers

    class Model(lightning.LightningModule):
        def forward(self, x):
            return x

        def validation_step(self, batch, number):
            pass

    trainer = lightning.Trainer(logger=False, enable_progress_bar=False, default_root_dir=tmp_path)
    loader = WinTorchDL(with_holes(3), 4, skip_errors=1, num_workers=0)
    trainer.validate(Model(), loader, verbose=False)
    with pytest.raises(KeyError, match="out of step"):
        trainer.predict(Model(), loader)

    class Trainer(transformers.Trainer):
        def get_test_dataloader(self, data):
            return WinTorchDL(data, 4, skip_errors=1, num_workers=0, collate_fn=lambda n: {"x": torch.tensor(n)})

    with pytest.raises(KeyError, match="out of step"):
        Trainer(Model(), transformers.TrainingArguments(tmp_path, report_to=[])).predict(with_holes(3))
