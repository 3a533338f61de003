"""What a reader of the notebook files and of the site sees."""

import json
import re

import pytest
from support import ROOT

NOTEBOOKS = ROOT / "nbs"


def code_cells(notebook):
    return [cell for cell in json.loads(notebook.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]


@pytest.mark.parametrize(
    "page, shown",
    [
        ("index", "image/png"),
        ("index", "accuracy"),
        ("index", "first choice on"),
        ("03_broken", "were left out: 1"),
        ("04_slow", "The largest stage is"),
        ("04_slow", "With the image options"),
        ("05_caching", "Epoch 1 took"),
        ("06_resuming", "Resuming fit 2 at epoch 1"),
        ("07b_troubleshooting", "Loading works."),
        ("11_checking", "writes to dataset.size"),
        ("14_speed", "12 megapixels"),
    ],
)
def test_the_manual_shows_its_outputs(page, shown):
    assert shown in json.dumps([cell["outputs"] for cell in code_cells(NOTEBOOKS / f"{page}.ipynb")])


def test_the_manual_has_short_lines_and_no_path_of_a_machine():
    for page in NOTEBOOKS.glob("*.ipynb"):
        for cell in code_cells(page):
            assert max(len(line.rstrip()) for line in cell["source"]) <= 80, (page.name, cell["source"])
            texts = [output.get("text") or output["data"].get("text/plain") for output in cell["outputs"]]
            assert not re.search(r"/(tmp|home|root|Users)/|\.py:\d|[A-Z]:\\\\", json.dumps(texts)), page.name


def test_every_link_leads_to_a_page():
    pages = {page.parent / (re.sub(r"^\d+b?_", "", page.stem) + ".html") for page in NOTEBOOKS.rglob("*.ipynb")}
    for page in NOTEBOOKS.rglob("*.ipynb"):
        for link in re.findall(r"\]\(([\w./]+\.html)", page.read_text(encoding="utf-8")):
            assert (page.parent / link).resolve() in pages, (page.name, link)
    for link in re.findall(r"\]\((nbs/[^)#]+)", (ROOT / "README.md").read_text(encoding="utf-8")):
        assert (ROOT / link).exists(), link
