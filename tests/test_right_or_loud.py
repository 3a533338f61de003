"""Any pipeline gives what `num_workers=0` gives, or warns by name. WINLOADERS_TEST_DRAWS sets how many are tried."""

import os
import random

import pipelines
import pytest
from support import WORKERS

DRAWS = int(os.environ.get("WINLOADERS_TEST_DRAWS", 12))
HARMLESS = ["never", "between epochs", "at each item, before it is read"]


def draw(seed):
    draws = random.Random(seed)
    parts = [draws.choice(list(choices)) for choices in (pipelines.HOMES, pipelines.CHANGES, pipelines.ITEMS)]
    return *parts, draws.choice(["module", "notebook"]), draws.choice([3, 8, 20]), draws.random() < 0.5


@pytest.mark.parametrize("home, change, item, defined_in, size, shuffle", list(map(draw, range(DRAWS))))
def test_a_pipeline_is_right_or_warns_by_name(home, change, item, defined_in, size, shuffle, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    parts = home, change, item, tmp_path if defined_in == "module" else None, size, shuffle
    expected = pipelines.stock(*parts).epochs
    for strategy in WORKERS:
        found = pipelines.ours(*parts, strategy=strategy)
        warned = "may differ" in found.said and "level" in found.said.lower()
        assert found.epochs == expected or warned, (strategy, found.said)
        sendable = (home, defined_in) != ("getattr", "notebook")  # its functions take only the globals that they name
        if change in HARMLESS and strategy != "threads" and sendable:
            assert (found.plan.strategy, found.said) == (strategy, "")
