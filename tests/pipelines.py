"""Pipelines built from parts: where their state lives, when it changes, what their items hold and do."""

import functools
import importlib
import random
import sys
import threading
import types
import uuid
import warnings
from contextlib import contextmanager, nullcontext

import numpy as np
from torch.utils.data import DataLoader

from winloaders import WinTorchDL

LENGTH = 72

# Each home has `read()` and `write(value)`, and calls its state `level`.
HOMES = {
    "attribute": ("", "return self.level", "self.level = value"),
    "class attribute": ("", "return type(self).level", "type(self).level = value"),
    "slot": ("", "return self.slotted.level", "self.slotted.level = value"),
    "dict": ("", "return self.levels['now']", "self.levels['now'] = value"),
    "list": ("", "return self.level_list[0]", "self.level_list[0] = value"),
    "array": ("", "return int(self.level_array[0])", "self.level_array[0] = value"),
    "tensor": ("", "return int(self.level_tensor)", "self.level_tensor.fill_(value)"),
    "global": ("level = 1", "return level", "global level; level = value"),
    "getattr": ("LEVEL = 1", "return globals()['lev'.upper() + 'EL']", "globals()['lev'.upper() + 'EL'] = value"),
    "default argument": ("def level(now=[1]): return now", "return level()[0]", "level()[0] = value"),
    "closure": (
        "def make():\n level = 1\n def get(): return level\n def put(new):\n  nonlocal level; level = new\n"
        " return get, put\nget, put = make()",
        "return get()",
        "put(value)",
    ),
    "singleton": (
        "class Only:\n one = None\n def __new__(cls):\n  if cls.one is None:\n"
        "   cls.one = super().__new__(cls); cls.one.level = 1\n  return cls.one\nOnly()",
        "return Only().level",
        "Only().level = value",
    ),
    "lru_cache": (
        "levels = [1]\n@functools.lru_cache\ndef cached(): return levels[0]",
        "return cached()",
        "levels[0] = value; cached.cache_clear()",
    ),
}
CHANGES = {
    "never": "pass",
    "between epochs": "pass",
    "at each item": "self.write(self.read() + 1)",
    "at each item, before it is read": "self.write(index)",
    "at one late item": "index == 41 and self.write(self.read() + 5)",
    "every 24 items": "index % 24 == 0 and self.write(1 + index // 24)",
    "by the sampler": "pass",
}
ITEMS = {
    "number": "index + 1000 * level",
    "tensor": "torch.tensor([index, level])",
    "dict": "{'index': index, 'values': np.full(5000, level)}",
    "array attribute": "sound(index, level)",
    "object": "Record(index, level)",
    "late items only": "index + 1000 * level * (index >= 50)",
}
# Each is set up in `__init__` and used by every item. None changes an item.
SIDE_EFFECTS = {
    "none": ("pass", "pass"),
    "DataFrame": (
        "import pandas; self.table = pandas.DataFrame({'path': ['a.jpg'] * 72, 'label': range(72)})",
        "self.table.iloc[index].label + self.table['label'][index]",
    ),
    "timer": ("pass", "self.last_loaded = time.perf_counter()"),
    "total time": ("self.seconds = 0.0", "began = time.perf_counter(); self.seconds += time.perf_counter() - began"),
    "counter": ("self.calls = 0", "self.calls += 1"),
    "global counter": ("global calls; calls = 0", "global calls; calls += 1"),
    "counts by label": ("self.counts = collections.Counter()", "self.counts[index % 7] += 1"),
    "logger": ("self.log = logging.getLogger('pipeline')", "self.log.debug('loading %d', index)"),
    "log in a list": ("self.loaded = []", "self.loaded.append(index)"),
    "item cache": ("self.cache = {}", "self.cache.setdefault(index, np.full(3, index))"),
    "item cache in a list": ("self.cache = [None] * 72", "self.cache[index] = self.cache[index] or str(index)"),
    "background thread": ("self.beat = 0.0", "pass"),
}
SOURCE = """
import collections, functools, logging, time, numpy as np, torch
{top}
class Sound(np.ndarray): rate = 0
def sound(index, rate):
    made = np.full(2, index).view(Sound); made.rate = rate
    return made
class Record:
    def __init__(self, index, rate): self.index, self.rate = index, rate
    def __reduce__(self): return Record, (self.index, 0)
class Slotted: __slots__ = ('level',)
class Data:
    level = 1
    def __init__(self):
        self.slotted, self.levels, self.level_list = Slotted(), {{'now': 1}}, [1]
        self.slotted.level, self.level_array, self.level_tensor = 1, np.ones(1), torch.ones(())
        {set_up}
    def read(self): {read}
    def write(self, value): {write}
    def __len__(self): return {length}
    def __getitem__(self, index):
        {side_effect}
        {change}
        level = self.read()
        return {item}
"""


def dataset(home, change, item, side_effect, folder):
    """A new dataset, from a module in `folder`, or defined as in a notebook if that is `None`."""
    top, read, write = HOMES[home]
    set_up, side_effect = SIDE_EFFECTS[side_effect]
    parts = {"set_up": set_up, "side_effect": side_effect, "change": CHANGES[change], "item": ITEMS[item]}
    source = SOURCE.format(top=top, read=read, write=write, length=LENGTH, **parts)
    if folder is None:
        exec(source, variables := {"__name__": "__main__"})
        return variables["Data"]()
    (folder / f"{(name := f'pipeline_{uuid.uuid4().hex}')}.py").write_text(source)
    importlib.invalidate_caches()
    return importlib.import_module(name).Data()


class Sampler:
    def __init__(self, data, size, shuffle, writes):
        self.data, self.size, self.shuffle, self.writes, self.epoch = data, size, shuffle, writes, 0

    def __iter__(self):
        self.epoch += 1
        order = np.random.default_rng(self.epoch).permutation(LENGTH) if self.shuffle else np.arange(LENGTH)
        for start in range(0, LENGTH, self.size):
            if self.writes:
                self.data.write(1 + start // 32)
            yield order[start : start + self.size].tolist()


def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, dict):
        return plain(list(value.values()))
    values = value.tolist() if hasattr(value, "tolist") else getattr(value, "index", value)
    return values, getattr(value, "rate", None)


@contextmanager
def in_the_background(step):
    """Another thread takes `step` every few milliseconds."""
    done = threading.Event()

    def repeat():
        while not done.wait(0.003):
            step()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def three_epochs(loader_class, home, change, item, side_effect, folder, size, shuffle, **options):
    """The batches as plain values, and the text of our warnings."""
    data = dataset(home, change, item, side_effect, folder)
    sampler = Sampler(data, size, shuffle, writes=change == "by the sampler")
    collate = list if item in ("array attribute", "object") else None
    loader, epochs = loader_class(data, batch_sampler=sampler, collate_fn=collate, **options), []
    beating = in_the_background(lambda: setattr(data, "beat", random.random()))
    with (
        warnings.catch_warnings(record=True) as caught,
        beating if side_effect == "background thread" else nullcontext(),
    ):
        warnings.simplefilter("always")
        if options:
            loader.start_workers()
        for epoch in range(3):
            epochs.append(plain(list(loader)))
            if change == "between epochs":
                data.write(10 + epoch)
    if folder is not None:
        del sys.modules[type(data).__module__]
    said = "\n".join(str(warning.message) for warning in caught if warning.category.__module__.startswith("winloaders"))
    return types.SimpleNamespace(epochs=epochs, said=said, plan=getattr(loader, "plan", None))


stock = functools.partial(three_epochs, DataLoader)
ours = functools.partial(three_epochs, WinTorchDL, num_workers=2)
