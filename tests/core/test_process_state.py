"""What lives outside the pickle is carried to kept workers, as it is at the start of each epoch."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
from fastai.data.transforms import ToTensor
from fastai.torch_core import TensorBase
from fastcore.basics import patch
from PIL import Image, ImageFile
from plum import Function
from support import Items, children, started, values

from winloaders import WinDL, WinTorchDL

pytestmark = pytest.mark.fastai


@pytest.fixture
def load(witness):
    def load(make, **keywords):
        keywords["after_item"] = [*keywords.get("after_item", ()), witness]
        result = values(started(WinDL(Items(make, 32), bs=4, strategy="spawn", num_workers=2, **keywords)))
        witness.confirm("spawn")
        assert len(set(result)) == 1
        return result[0]

    load(lambda index: 0)  # the workers are older than whatever the test changes
    return load


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module of the user's, and imports it."""
    name = f"units_{tmp_path.name[-12:]}"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    sys.modules.pop(name, None)


@pytest.mark.slow
@pytest.mark.core
def test_the_directory_and_the_environment(load, tmp_path, monkeypatch):
    (tmp_path / "number").write_text("5")
    with monkeypatch.context() as changes:
        changes.chdir(tmp_path)
        changes.setenv("SHIFT", "10")
        assert load(lambda index: int(Path("number").read_text()) + int(os.environ["SHIFT"])) == 15
    assert load(lambda index: "SHIFT" in os.environ) is False


def test_settings_of_torch_and_pillow(load, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    torch.set_default_dtype(torch.float64)
    try:
        assert (
            load(lambda _: torch.ones(1).element_size() + ImageFile.LOAD_TRUNCATED_IMAGES + Image.MAX_IMAGE_PIXELS)
            == 1009
        )
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
@pytest.mark.core
def test_a_setting_changed_after_the_import(load, module):
    units = module("FACTOR = 1\nclass Scale:\n    by = 1\n    def __call__(self, x): return FACTOR * self.by\n")
    units.FACTOR, units.Scale.by = 100, 2
    assert load(units.Scale()) == 200
    units.FACTOR = 7
    assert load(lambda index: units.FACTOR) == 7


def test_a_global_that_cant_be_pickled_is_built_by_the_workers_own_import(load, module):
    units = module(
        "import hashlib\nCORE, UNSET = hashlib.md5(), object()\n"
        "def size(x, y=UNSET): return CORE.digest_size * (y is UNSET)\n"
    )
    assert load(units.size) == 16


@pytest.mark.slow
@pytest.mark.restarts
def test_an_edited_module_runs_as_the_main_process_has_it(module, witness):
    def load(make):
        dl = WinTorchDL(Items(lambda index: witness(make(index)), 32), 4, strategy="spawn", num_workers=2)
        [result] = set(values(started(dl)))
        witness.confirm("spawn")
        return result

    load(lambda index: 0)  # the workers are older than the edits
    units = module("def convert(x): return 1\n")
    module("def convert(x): return 22\n")
    assert load(units.convert) == 1
    module("def helper(): return 333\ndef convert(x): return helper()\n")
    assert load(importlib.reload(units).convert) == 333


@pytest.mark.slow
def test_a_module_loaded_from_a_path_or_from_no_file(load, tmp_path, monkeypatch):
    (tmp_path / "my-plugin.py").write_text("def make(x): return 9\n")
    spec = importlib.util.spec_from_file_location("plugin_by_path", tmp_path / "my-plugin.py")
    by_path, in_memory = importlib.util.module_from_spec(spec), type(sys)("plugin_in_memory")
    spec.loader.exec_module(by_path)
    exec("def make(x): return 4", vars(in_memory))
    for plugin, expected in (by_path, 9), (in_memory, 4):
        monkeypatch.setitem(sys.modules, plugin.__name__, plugin)
        assert load(plugin.make) == expected


@pytest.mark.slow
@pytest.mark.core
def test_a_patched_method_comes_and_goes(load):
    @patch
    def doubled(self: TensorBase):
        return 2 * self

    try:
        assert load(lambda index: TensorBase(4).doubled()) == 8
    finally:
        del TensorBase.doubled
    assert load(lambda index: hasattr(TensorBase, "doubled")) is False


def test_a_method_added_to_to_tensor(load, monkeypatch):
    class Reading: ...

    stock = [method.implementation for method in ToTensor.encodes.methods]
    monkeypatch.setattr(ToTensor, "encodes", Function(stock[0]))
    for method in stock:
        ToTensor.encodes.dispatch(method)

    @ToTensor
    def encodes(self, reading: Reading):
        return torch.tensor(6)

    assert load(lambda index: Reading(), after_item=[ToTensor()]) == 6


STALE = {
    "lru_cache": "LABELS = {}\n@functools.lru_cache\ndef label(n): return LABELS.get(n, 0)\n"
    "def fix(): LABELS[29] = 1; label.cache_clear()",
    "default argument": "def label(n, labels={}): return labels.get(n, 0)\ndef fix(): label.__defaults__[0][29] = 1",
    "getattr": "class Labels: n29 = 0\ndef label(n): return getattr(Labels, f'n{n}', 0)\ndef fix(): Labels.n29 = 1",
    "decorator": "def counted(f):\n fixed = {}\n @functools.wraps(f)\n def g(n): return fixed.get(n, f(n))\n return g\n"
    "@counted\ndef label(n): return 0\ndef fix(): label.__closure__[1].cell_contents[29] = 1",
}


@pytest.mark.parametrize("kind", STALE)
def test_one_label_corrected_between_epochs_reaches_the_same_workers(kind, module, witness):
    labels = module(f"import functools\n{STALE[kind]}")
    dl = started(WinDL(Items(labels.label, 32), bs=4, after_item=witness, strategy="spawn", num_workers=2))
    assert values(dl) == [0] * 32
    witness.confirm("spawn")
    workers = {child.pid for child in children()}  # one of them may get no task in so short an epoch
    labels.fix()
    assert values(dl) == [0] * 29 + [1, 0, 0] and witness.confirm("spawn") <= workers
