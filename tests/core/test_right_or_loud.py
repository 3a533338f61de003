"""A harmful pipeline gives what `num_workers=0` gives, or warns by name; a harmless one gets processes, in silence.

WINLOADERS_TEST_DRAWS sets how many of each are tried.
"""

import os
import random

import pipelines
import pytest
from support import PROCESSES, WORKERS

DRAWS = int(os.environ.get("WINLOADERS_TEST_DRAWS", 12))
HARMLESS = ["never", "between epochs", "at each item, before it is read"]
HARMFUL = [change for change in pipelines.CHANGES if change not in HARMLESS]


def draw(seed, changes):
    draws = random.Random(seed)
    parts = [draws.choice(list(choices)) for choices in (pipelines.HOMES, changes, pipelines.ITEMS)]
    side_effect = list(pipelines.SIDE_EFFECTS)[seed % len(pipelines.SIDE_EFFECTS)]
    return *parts, side_effect, draws.choice(["module", "notebook"]), draws.choice([3, 8, 20]), draws.random() < 0.5


def pipelines_with(changes):
    drawn = [draw(seed, changes) for seed in range(DRAWS)]
    return pytest.mark.parametrize("drawn", drawn, ids=lambda parts: "-".join(map(str, parts)))


@pytest.fixture
def parts(drawn, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    *first, defined_in, size, shuffle = drawn
    return *first, tmp_path if defined_in == "module" else None, size, shuffle


@pytest.mark.slow
@pytest.mark.parametrize("strategy", WORKERS)
@pipelines_with(HARMFUL)
def test_a_harmful_pipeline_is_right_or_warns_by_name(parts, strategy):
    found = pipelines.ours(*parts, strategy=strategy)
    warned = "may differ" in found.said and "level" in found.said.lower()
    assert found.epochs == pipelines.stock(*parts).epochs or warned, found.said


@pytest.mark.slow
@pytest.mark.parametrize("strategy", WORKERS)
@pipelines_with(HARMLESS)
def test_a_harmless_pipeline_is_right_and_keeps_its_processes_in_silence(parts, strategy):
    found = pipelines.ours(*parts, strategy=strategy)
    assert found.epochs == pipelines.stock(*parts).epochs, found.said
    home, folder = parts[0], parts[4]
    sendable = home != "getattr" or folder  # a notebook's functions take only the globals that they name
    if strategy in PROCESSES and sendable:
        assert (found.plan.strategy, found.said) == (strategy, "")
