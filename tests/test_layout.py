"""The core can be read, and runs, without any feature."""

import ast
import graphlib
import re
import shutil

import pytest
from support import PROCESSES, ROOT, run_python

PACKAGE = ROOT / "winloaders"
FEATURES = ["cache", "images", "profiling", "resume", "run", "skipping"]
BASICS = {"core", "errors", "options", "registry"}
MAY_IMPORT = {
    "errors": set(),
    "options": set(),
    "registry": {"core"},
    "core": BASICS,
    "for_torch": {*BASICS, "for_torch", "features"},
    "for_fastai": {*BASICS, "for_torch", "for_fastai", "features"},
    **{feature: {*BASICS, "for_torch", "for_fastai", feature} for feature in FEATURES},
}
MODULES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts): file
    for file in PACKAGE.rglob("*.py")
    if file.name != "_modidx.py"
}


def imports_of(module, lazy):
    """Ours by their modules' names, and other libraries' as `outside.name`. `lazy` takes in those in functions."""
    tree = ast.parse(MODULES[module].read_text(encoding="utf-8"))
    package = module.split(".")[:-1]
    for node in ast.walk(tree) if lazy else tree.body:
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = ["winloaders", *package[: len(package) + 1 - node.level]] if node.level else []
            names = [".".join(filter(None, [*start, node.module, alias.name])) for alias in node.names]
        for name in names:
            library, _, inner = name.partition(".")
            if library != "winloaders":
                yield f"outside.{library}"
            else:
                yield inner if inner in MODULES else inner.rpartition(".")[0] or "__init__"


def test_the_listing_names_the_features():
    assert len(list(PACKAGE.glob("*.py"))) <= 12
    assert {module.partition(".")[0] for module in MODULES if "." in module} == {
        *FEATURES,
        "core",
        "for_torch",
        "for_fastai",
    }


def test_each_folder_imports_only_what_it_may():
    for module in MODULES:
        folder = module.partition(".")[0]
        for name in imports_of(module, lazy=True):
            theirs, _, inner = name.partition(".")
            if theirs == "outside":
                assert not (folder in (*BASICS, "for_torch") and re.match("fast|PIL|plum", inner)), (module, name)
            elif folder in MAY_IMPORT and (folder, name) != ("images", "cache.store"):
                assert theirs in MAY_IMPORT[folder], (module, name)


def test_there_is_no_cycle_of_imports_and_the_table_of_features_is_lazy():
    imports = {module: set(imports_of(module, lazy=False)) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > len(MODULES)
    assert not {name.partition(".")[0] for name in imports["features"]} & set(FEATURES)


def test_each_notebook_lies_where_its_module_does():
    special = {"__init__": "package", "__main__": "main"}
    for module in MODULES:
        path = special.get(module, module.replace("__init__", "index").replace(".", "/"))
        text = (ROOT / "nbs" / "api" / f"{path}.ipynb").read_text(encoding="utf-8")
        assert re.search(r"default_exp ([\w.]+)", text)[1] == module


def test_each_folders_first_page_lists_its_modules():
    for page in (ROOT / "nbs" / "api").rglob("index.ipynb"):
        text = page.read_text(encoding="utf-8")
        for notebook in set(page.parent.glob("*.ipynb")) - {page}:
            assert f"[{notebook.stem}]({notebook.stem}.html)" in text, notebook


LOAD_AN_EPOCH = """
import importlib.util, sys
import torch
import fastai.vision.core  # with which a fastai loader looks for photos

# An editable install would find the missing folder in the checkout.
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in finder.__module__]

class Numbers:
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(64))

for feature in sys.argv[2:]:  # in one process, since importing fastai takes longer than all the rest
    for name in [name for name in sys.modules if name.startswith("winloaders")]:
        del sys.modules[name]
    sys.path.insert(0, f"without {feature}")
    from winloaders import WinDL, WinTorchDL, shutdown

    assert not importlib.util.find_spec(f"winloaders.{feature}")
    for kind, data in (WinTorchDL, Numbers()), (WinTorchDL, Stream()), (WinDL, Numbers()):
        loader = kind(data, 4, num_workers=1, strategy=sys.argv[1])
        loader.start_workers()
        assert torch.cat(list(loader)).tolist() == list(range(64))
        assert loader.plan.strategy == sys.argv[1] and loader._planner.usage.from_workers
    shutdown()
    print(feature)
"""


@pytest.mark.program
def test_an_epoch_loads_without_each_features_folder(tmp_path):
    for feature in FEATURES:
        copy = shutil.copytree(PACKAGE, tmp_path / f"without {feature}" / "winloaders")
        shutil.rmtree(copy / feature)
    assert run_python("-c", LOAD_AN_EPOCH, PROCESSES[0], *FEATURES, cwd=tmp_path).stdout.split() == FEATURES
