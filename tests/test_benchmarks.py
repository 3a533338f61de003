"""The benchmarks run. Their figures aren't tested."""

import json
import math

import pytest
from support import ROOT, run_python

pytestmark = pytest.mark.program
TITLES = {
    "steady": "photos, items/s",
    "images": "by image option",
    "validation": "a validation set",
    "folders": "an ImageFolder with v2",
    "own_datasets": "an own dataset, OpenCV",
    "awkward": "tiny images",
    "filling": "fills the cache",
    "quality": "accuracy over three seeds",
    "small": "short texts",
    "ceiling": "only sleep",
    "in_step": "a sampler in step",
    "fallback": "can't be pickled",
    "busy": "on a busy machine",
    "large_items": "peak memory",
    "hits": "ms for a hit",
    "checkpoints": "ResumeCallback with",
    "waits": "first batch of a later epoch",
    "fit": "epochs from a cold start",
    "tables": "collaborative",
    "memory": "added by all workers",
    "records": "CPU before the first batch",
    "overhead": "one tiny item",
    "gpu": "a ResNet-18 epoch",
}


@pytest.mark.timeout(1200)
def test_every_suite_runs_at_a_tiny_size(photos, tmp_path):
    command = [ROOT / "benchmarks" / "run.py", photos, "--size", 0.001, "--repeats", 1, "--workers", 1]
    rows = ["stock serial", "torch persistent", "threads", "auto", "torchvision", "spawn, both", "spawn, cache_images"]
    run_python(*command, "--rows", *rows, "--out", tmp_path, "--suites", *TITLES, timeout=1180)
    tables = json.loads((tmp_path / "results.json").read_text())["tables"]
    assert all(any(words in title for title in tables) for words in TITLES.values())
    assert all(math.isfinite(row["median"]) for rows in tables.values() for row in rows.values())
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    assert "{" + ",".join(TITLES) + "}" in run_python(*command, "--size", "x", check=False).stderr  # and no more


def test_a_short_run_of_interrupts():
    assert "100 interrupts" in run_python(ROOT / "benchmarks" / "interrupts.py", "--interrupts", 100).stdout


def test_a_short_chaos_run():
    assert "12 faults" in run_python(ROOT / "benchmarks" / "chaos.py", "--faults", 12, "--seed", 1).stdout


def test_each_way_to_exit_at_once():
    assert "5 of 5 scripts" in run_python(ROOT / "benchmarks" / "exits.py", "--scripts", 5).stdout
