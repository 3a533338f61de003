"""A script with no guard that starts processes in many ways. Usage: own_processes.py START_METHOD

It prints the same whether they are forked, or spawned under `winloaders run`.
"""

import concurrent.futures
import enum
import functools
import hashlib
import logging
import multiprocessing
import pickle
import sqlite3
import sys
import threading
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from pathlib import Path
from random import random
from typing import NamedTuple, NewType, TypeVar

import numpy

multiprocessing.set_start_method(sys.argv[1])
print("the top level", flush=True)
Path("config.py").write_text("SIZE = 8\nclass Rates:\n    top = 1\ndef area(): return SIZE * SIZE * Rates.top\n")
sys.path.insert(0, ".")
config = __import__("config")
config.SIZE = 5
config.Rates.top = 2
SCALE = 1
STATE = {}
counter = multiprocessing.Value("i", 0)
hits = multiprocessing.Value("i", 0)
client = None
logging.basicConfig(level="INFO", stream=sys.stdout, format="log: %(message)s")
numpy.random.seed(0)
lock = threading.Lock()
settings = open("config.py")  # noqa: SIM115
database = sqlite3.connect("rows.db")
database.executescript("create table if not exists rows as select 7 as n")


Length = NewType("Length", int)
Anything = TypeVar("Anything")


class Colour(enum.Enum):
    RED = 1


class Point(NamedTuple):
    x: int


class Shape(ABC):
    kinds = {}
    made = 0

    def __init_subclass__(cls):
        Shape.kinds[cls.__name__] = cls

    @abstractmethod
    def area(self): ...


@dataclass
class Square(Shape):
    side: Length
    notes: list = field(default_factory=list)

    @property
    def area(self):
        return self.side**2 * SCALE


class Slim:
    __slots__ = ("width", "__hidden")

    def __init__(self, width):
        self.width = self.__hidden = width

    def wider(self):
        return Slim(self.__hidden + 1)


class Refused(Exception):
    pass


class Scratch:
    def __init__(self):
        self.file = Path("scratch")
        self.file.touch()

    def __del__(self):
        self.file.unlink()


scratch = Scratch()


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def set_up(shared):
    global counter
    counter = shared
    STATE["offset"] = 100
    count.step = 2


def count(x):
    with counter.get_lock():
        counter.value += count.step
    return x + STATE["offset"]


def describe(square):
    Shape.made += 1
    copy = pickle.loads(pickle.dumps(square))
    return isinstance(square, Square), copy.area, Square(2), Colour.RED, Point(1), sorted(Shape.kinds)


def refuse(x: Anything):
    raise Refused(asdict(Square(x)))


def look_around():
    with lock:
        settings.seek(0)
        line = settings.readline().strip()
    return (
        line,
        config.area(),
        fibonacci(30),
        scratch.file.name,
        Path(__file__).name,
        concurrent.futures.FIRST_COMPLETED,
    )


def client_name():
    global client
    if client is None:
        client = hashlib.md5()
    with hits.get_lock():
        hits.value += 1
    logging.info("it is %s", client.name)
    sys.stdout.flush()
    return numpy.random.randint(1000)


def draw(answers):
    answers.put(random())


with multiprocessing.Pool(2, set_up, (counter,)) as pool:
    print(pool.map(count, range(4), 1), counter.value)
    SCALE = 9  # too late for this pool
    result = pool.apply(describe, (Square(3),))
    print(result, type(result[2]) is Square, result[3] is Colour.RED, Shape.made)
    try:
        pool.apply(refuse, (4,))
    except Refused as error:
        print("refused", error)
    print(pool.apply(look_around))
print(scratch.file.exists())

client_name()
with concurrent.futures.ProcessPoolExecutor(1) as executor:
    print(executor.submit(describe, Square(3)).result()[1], executor.submit(Slim(1).wider).result().width, flush=True)
    print(executor.submit(client_name).result(), hits.value)

answers = multiprocessing.Queue()
drawers = [multiprocessing.Process(target=draw, args=(answers,)) for _ in range(2)]
for process in drawers:
    process.start()
print("other draws", answers.get(timeout=120) != answers.get(timeout=120))
for process in drawers:
    process.join()

rows = [1]
table = {"rows": rows}
tasks = multiprocessing.Queue()
tasks.put(Square(4))  # before its reader has started


class Stage(multiprocessing.Process):
    def run(self):
        rows.extend(database.execute("select n from rows").fetchone())
        inner = multiprocessing.Process(target=lambda: answers.put((table, tasks.get(timeout=120).area)))
        inner.start()
        inner.join()


stage = Stage()
stage.start()
print(answers.get(timeout=120), rows)
stage.join()
database.close()
settings.close()
