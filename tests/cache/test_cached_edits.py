"""Edits to a project never leave `@cached` with a stale result. The backstop is off, so the key must see each."""

import importlib
import re
import sys
import tempfile
from pathlib import Path
from string import Template

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from winloaders.cache import cached as caching

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Comparing all that")

# Each item takes a branch of its own, and each `$name` is a number that an edit changes.
FILES = {
    "project/tools/features.py": "SHIFT = $shift\ndef mel(): return $mel\ndef spare(): return SHIFT",
    "project/tools/late.py": "TABLE = {'a': $table}\ndef helper(): return $late",
    "project/settings.py": "SIZE = $size\nDEPTH = $depth\nclass CFG:\n    n_fft = $n_fft\n    lr = $unread",
    "project/data.py": """
import functools, os, torch
from pathlib import Path
import project.tools.features
from project import settings
from project.settings import CFG
from winloaders import cached

CONSTANT, HERE = $constant, Path(__file__).parent.parent
model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
model.weight.fill_($weight)
torch.Tensor.cleaned = lambda self: $patch + PATCHED
PATCHED = $patched

def helper(extra=$default): return inner() + extra
def inner(): return $helper
def make(value): return lambda: value
closure = make($closure)

class Rows:
    scale = $attribute
    @functools.cache
    def __getitem__(self, index): return $decorated
    @property
    def size(self): return self.scale + self.more()
    def more(self): return $method
rows, other = Rows(), Rows()

@cached(check=False)
def read(index, kind="mel"):
    print("ran")
    if index == 0: return $body
    if index == 1: return helper() + CONSTANT + closure()
    if index == 2: return settings.SIZE + CFG.n_fft + getattr(settings, "DEP" + "TH")
    if index == 3: return getattr(project.tools.features, kind)() + project.tools.features.spare()
    if index == 4:
        from .tools.late import TABLE, helper as late
        return late() + TABLE["a"]
    if index == 5: return rows[0] + other.size
    if index == 6: return int(model(torch.ones(1)))
    if index == 7: return torch.ones(1).cleaned()
    if index == 8: return int((HERE / "files" / f"{index}.txt").read_text())
    if index == 9: return sum(os.path.exists(f"{HERE}/labels/{n}") for n in range(9))
    return len(os.listdir(f"{HERE}/labels"))
""",
    "files/8.txt": "$file",
}
NAMES = sorted({word for text in FILES.values() for word in re.findall(r"\$(\w+)", text)} | {"labels"})


def write(folder, numbers):
    for name, text in FILES.items():
        file, text = folder / name, Template(text).substitute(numbers)
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists() or file.read_text() != text:
            file.write_text(text)
    (folder / "labels").mkdir(exist_ok=True)
    for number in range(numbers["labels"]):
        if not (folder / "labels" / str(number)).exists():
            (folder / "labels" / str(number)).touch()


def run_afresh():
    """The cached results and the true ones, as a new process would import the project."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "project"]:
        del sys.modules[name]
    importlib.invalidate_caches()
    caching._tallies.clear()
    read = importlib.import_module("project.data").read
    return [read(index) for index in range(11)], [read.__wrapped__(index) for index in range(11)]


def check(edits, capsys):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("WINLOADERS_CACHE_DIR", f"{folder}/store")
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.setattr(torch.Tensor, "cleaned", None, raising=False)
        numbers, before = dict.fromkeys(NAMES, 1), None
        for edit in [[], *edits]:
            numbers.update({name: numbers[name] + 1 for name in edit})
            write(Path(folder), numbers)
            ours, true = run_afresh()
            assert ours == true and (true != before or set(edit) <= {"unread"})
            before = true
        capsys.readouterr()
        assert run_afresh()[0] == true and capsys.readouterr().out.count("ran") == 11  # the true ones alone


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_edit_is_seen(name, capsys):
    check([[name]], capsys)


@pytest.mark.slow
@pytest.mark.core  # bytecode differs between Pythons
@settings(max_examples=15)
@given(edits=st.lists(st.sets(st.sampled_from(NAMES), min_size=1, max_size=3), min_size=2, max_size=6))
def test_random_edits_never_leave_a_stale_result(edits, capsys):
    check(edits, capsys)
