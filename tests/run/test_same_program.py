"""Under `winloaders run`, a program that says `num_workers=0` prints what it prints under `python`.

WINLOADERS_TEST_DRAWS sets how many random programs are tried.
"""

import os
import random
import time

import pytest
from support import PROCESSES, run_python, values
from torch.utils.data import DataLoader

from winloaders import WinTorchDL

DRAWS = int(os.environ.get("WINLOADERS_TEST_DRAWS", 32))
WRITERS = ["loop", "sampler", "item", "collation"]
# For each place: what the module holds, what the dataset holds, how to read a row, and how to add to it.
PLACES = {
    "attribute": ("", "self.level = 0", "return self.level", "self.level += amount"),
    "list": ("", "self.rows = [0] * SIZE", "return self.rows[row]", "self.rows[row] += amount"),
    "dict": ("", "self.rows = dict.fromkeys(range(SIZE), 0)", "return self.rows[row]", "self.rows[row] += amount"),
    "records": (
        "",
        "self.rows = [{'box': [0, n]} for n in range(SIZE)]",
        "return self.rows[row]['box'][0]",
        "self.rows[row]['box'][0] += amount",
    ),
    "array": ("", "self.rows = np.zeros((SIZE, 40))", "return int(self.rows[row, 7])", "self.rows[row, 7] += amount"),
    "tensor": (
        "",
        "self.rows = torch.zeros(SIZE, 80)",
        "return int(self.rows[row, 7])",
        "self.rows.data[row, 7] += amount",
    ),
    "global": ("level = 0", "pass", "return level", "global level; level += amount"),
    "closure": (
        "def make():\n level = 0\n def get(): return level\n def put(amount):\n  nonlocal level; level += amount\n"
        " return get, put\nget, put = make()",
        "pass",
        "return get()",
        "put(amount)",
    ),
}
SIZES = {"small": 97, "medium": 5000, "large": 200_000}
PROGRAM = """
import time, numpy as np, torch
from torch.utils.data import DataLoader
SIZE, WRITER, MOMENTS, OWN_ROW = {size}, {writer!r}, {moments!r}, {own_row}
{top}
class Data:
    def __init__(self): {set_up}
    def read(self, row): {read}
    def add(self, row, amount): {add}
    def __len__(self): return 96
    def __getitem__(self, index):
        time.sleep(0.002)
        self.turn("item", index, index)
        return index, self.read(index) + self.read(SIZE - 1)
    def turn(self, who, index, row):
        if who == WRITER and index in MOMENTS:
            self.add(row if OWN_ROW else SIZE - 1, 1 + index)
def collate(items):
    data.turn("collation", items[0][0], items[0][0])
    return [value for _, value in items]
def batches():
    for start in range(0, 96, 8):
        data.turn("sampler", start, start + 3)
        yield list(range(start, start + 8))
class Sampler:
    def __iter__(self): return batches()
data, seen = Data(), []
order = dict(batch_sampler=Sampler()) if WRITER == "sampler" else dict(batch_size=8)
loader = DataLoader(data, collate_fn=collate, **order)
getattr(loader, "start_workers", list)()
for epoch in range(2):
    for step, batch in enumerate(loader):
        seen.append(sum(batch))
        data.turn("loop", 8 * step, min(95, 8 * step + 11))
print({name!r}, seen, sum(map(data.read, range(96))), data.read(SIZE - 1))
"""


def draw_program(seed):
    draws = random.Random(seed)
    writer, place = WRITERS[seed % len(WRITERS)], list(PLACES)[seed // len(WRITERS) % len(PLACES)]
    size, first = draws.choice(list(SIZES)), 8 * draws.randrange(12)
    moments = draws.choice([range(96), range(first, first + 1), range(first, 96), range(first, 96, 32)])
    # Of data that is too large to compare before each batch, only the batch's own rows are.
    own_row = draws.random() < 0.5 or (size == "large" and moments != range(96))
    parts = dict(zip(("top", "set_up", "read", "add"), PLACES[place]))
    name = f"{seed}: {writer} writes to a {size} {place} at {moments}, {own_row=}"
    return PROGRAM.format(size=SIZES[size], writer=writer, moments=moments, own_row=own_row, name=name, **parts)


@pytest.mark.program
@pytest.mark.timeout(300 + 15 * DRAWS)
def test_random_programs_that_share_state(tmp_path):
    programs = list(map(draw_program, range(DRAWS)))
    (script := tmp_path / "train.py").write_text(f"for text in {programs!r}: exec(text, {{'__name__': '__main__'}})")
    limit = 100 + 5 * DRAWS
    stock = run_python(script, timeout=limit)
    for strategy in PROCESSES:
        environment = {**os.environ, "WINLOADERS_STRATEGY": strategy}
        ours = run_python("-m", "winloaders", "run", script, env=environment, timeout=limit)
        assert ours.stdout.splitlines() == stock.stdout.splitlines() and len(stock.stdout.splitlines()) == DRAWS
        assert "Warning" not in ours.stderr


@pytest.mark.slow
@pytest.mark.parametrize("strategy", PROCESSES)
def test_a_million_records_that_nobody_writes_to_keep_their_workers(strategy, witness):
    class Records:
        def __init__(self):
            self.records = [{"id": number, "label": number % 7} for number in range(10**6)]

        def __len__(self):
            return len(self.records)

        def __getitem__(self, index):
            time.sleep(0.001)
            return witness(self.records[index]["id"])

    order = range(0, 10**6, 2500)
    loader = WinTorchDL.from_dl(DataLoader(Records(), 8, sampler=order), strategy=strategy)
    loader.start_workers()
    for _ in range(2):
        assert values(loader) == list(order) and loader.plan.strategy == strategy
        assert witness.confirm(strategy)
