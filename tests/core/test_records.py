"""Unchanged records aren't scanned or pickled again, and no change to them is missed."""

from collections import OrderedDict
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from support import PROCESSES, Items, started, values
from torch.utils.data import DataLoader

from winloaders import WinTorchDL
from winloaders.core.inspection import bulk
from winloaders.core.workers.spawn import send
from winloaders.core.writes.rows import OVERWRITTEN, UNCHANGED, ArrayRows

ROWS = 400


class Note:
    def __init__(self):
        self.first = 1


@dataclass(slots=True)
class Slotted:
    first: int = 1


def record():
    return {"boxes": [[1, 2], [3]], "note": Note(), "order": OrderedDict(a=1, b=2), "tags": {1}, "last": 1}


def rename(mapping, old, new):
    mapping[new] = mapping.pop(old)


EDITS = {
    "an equal value": lambda row: row.update(last=True),
    "a renamed key": lambda row: rename(row, "last", "final"),
    "a renamed attribute": lambda row: rename(vars(row["note"]), "first", "second"),
    "an attribute": lambda row: setattr(row["note"], "first", 2),
    "an entry that moves on": lambda row: row["boxes"][1].insert(0, row["boxes"][0].pop()),
    "an entry that moves back": lambda row: row["boxes"][0].append(row["boxes"][1].pop()),
    "an order": lambda row: row["order"].move_to_end("a"),
    "a set": lambda row: row["tags"].add(2),
    "a list": lambda row: row["boxes"][1].append(4),
}
HOLDERS = {"list": list, "column": lambda rows: pd.DataFrame({"label": range(ROWS), "row": rows}).row}


def shown(row):
    return repr({**row, "note": vars(row["note"])})


@pytest.mark.core
@pytest.mark.parametrize("holder", HOLDERS)
def test_each_kind_of_edit_between_epochs_takes_effect(holder, witness):
    rows = HOLDERS[holder]([record() for _ in range(ROWS)])
    data = Items(lambda index: witness(shown(rows[index])), ROWS)
    loader = started(WinTorchDL(data, 50, strategy="spawn", num_workers=2))
    list(loader)
    for number, (name, edit) in enumerate(EDITS.items()):
        edit(rows[300 + number])
        assert list(loader) == list(DataLoader(data, 50)), name
        witness.confirm("spawn")


@pytest.mark.parametrize("holder", HOLDERS)
def test_unchanged_records_are_neither_scanned_nor_pickled_again(holder, witness):
    rows = HOLDERS[holder]([record() for _ in range(ROWS)])
    data = Items(lambda index: witness(shown(rows[index])), ROWS)
    loader = started(WinTorchDL(data, 50, strategy="spawn", num_workers=2))
    first = list(loader)
    with mock.patch.object(bulk, "_scan") as scan, mock.patch.object(send, "PackedRecords") as pickled:
        assert list(loader) == first
    assert not (scan.called or pickled.called)
    witness.confirm("spawn")


@pytest.mark.parametrize("make", [Slotted, lambda: bytearray(1)])
def test_what_cant_be_compared_by_identity_isnt_remembered(make):
    found = bulk.Bulk(remembers=True)
    assert found.takes([[make()] for _ in range(ROWS)]) and found.found[0].contents is None


@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_list_in_a_table_that_the_loop_edits_is_seen_at_once(strategy, witness):
    def run(make):
        table = pd.DataFrame({"tags": [[number] for number in range(ROWS)]})
        loader, found = make(Items(lambda index: witness(sum(table.tags[index])), ROWS)), []
        for epoch in range(2):
            for number, batch in enumerate(loader):
                found += batch.tolist()
                if number == 4:
                    table.tags[260 + epoch].append(1000)
        return found

    expected = run(lambda data: DataLoader(data, 50))
    assert run(lambda data: started(WinTorchDL(data, 50, strategy=strategy, num_workers=2))) == expected
    witness.confirm(strategy)


def test_records_that_a_sampler_edits_as_it_starts_are_sent_again(witness):
    rows = [{"epoch": 0} for _ in range(ROWS)]

    class Marking:
        def __iter__(self):
            rows[-1]["epoch"] += 1
            yield from range(ROWS)

    data = Items(lambda index: witness(rows[index]["epoch"]), ROWS)
    loader = started(WinTorchDL(data, 50, sampler=Marking(), strategy="spawn", num_workers=2))
    assert [values(loader)[-1] for _ in range(3)] == [1, 2, 3]
    witness.confirm("spawn")


@pytest.mark.parametrize(
    "view_of",
    [
        lambda array: array.transpose(0, 2, 3, 1),  # as torchvision's CIFAR10 keeps its images
        lambda array: array.T,
        lambda array: array[::-1, :, ::2],
    ],
)
def test_a_write_is_seen_in_an_array_of_any_layout(view_of):
    array = view_of(np.zeros((40, 3, 32, 32), np.uint8))
    rows = ArrayRows(array)
    rows.note(rows.blocks)
    assert rows.change(rows.blocks) == UNCHANGED
    for row in 0, 17, len(array) - 1:
        array[row, 1, 2, -1] += 1
        assert rows.change(rows.blocks_with([row])) == OVERWRITTEN
        assert rows.change(rows.blocks) == UNCHANGED
