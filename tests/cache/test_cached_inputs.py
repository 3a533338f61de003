"""`@cached` stores a call only if its inputs are accounted for. The check is off, so that no recheck can help."""

import functools
import http.client
import http.server
import json
import os
import queue
import sqlite3
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from os.path import exists
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import STRATEGIES, Items, linux_only, started, values

from winloaders import WinTorchDL, cached, per_worker
from winloaders.cache import cached as caching
from winloaders.cache.store import Store

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Comparing all that")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    caching._tallies.clear()


@pytest.fixture
def ran(capsys):
    """How many calls have run since the last look."""
    return lambda: capsys.readouterr().out.count("ran")


def counted(function, **options):
    return cached(lambda *arguments: print("ran") or function(*arguments), check=False, **options)


def write_image(path, value):
    Image.new("L", (8, 8), value).save(path)


def write_hdf5(path, value):
    with h5py.File(path, "w") as file:
        file["x"] = [value]


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["x"][0]


def write_database(path, value):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(f"pragma synchronous=off; drop table if exists t; create table t as select {value} x")


def read_database(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("select x from t").fetchone()[0]


def reader_of(library):
    """The suffix of its files, and functions that write and read one number."""
    if library == "cv2":
        cv2 = pytest.importorskip("cv2")
        return "png", write_image, lambda path: cv2.imread(path).max()
    if library == "soundfile":
        soundfile = pytest.importorskip("soundfile")
        return (
            "wav",
            lambda path, value: soundfile.write(path, np.full(8, value, np.int16), 8000),
            lambda path: soundfile.read(path, dtype="int16")[0][0],
        )
    if library == "pyarrow":
        pytest.importorskip("pyarrow")
        return (
            "parquet",
            lambda path, value: pd.DataFrame({"x": [value]}).to_parquet(path),
            lambda path: pd.read_parquet(path, engine="pyarrow").x[0],
        )
    return {
        "numpy": ("npy", lambda path, value: np.save(path, [value]), lambda path: np.load(path, mmap_mode="r")[0]),
        "PIL": ("png", write_image, lambda path: np.array(Image.open(path)).max()),
        "h5py": ("h5", write_hdf5, read_hdf5),
        "sqlite3": ("db", write_database, read_database),
    }[library]


def on_a_pool(read, path):
    with ThreadPoolExecutor(2) as pool:
        return pool.submit(read, path).result()


@pytest.mark.core
@pytest.mark.parametrize("library", ["numpy", "PIL", "cv2", "h5py", "soundfile", "pyarrow", "sqlite3"])
def test_one_edited_file_is_read_again_and_the_others_are_hits(library, ran):
    """`WINLOADERS_TEST_FILES` sets how many files there are."""
    suffix, write, read = reader_of(library)
    count = int(os.environ.get("WINLOADERS_TEST_FILES", 8))
    paths, expected = [f"{n}.{suffix}" for n in range(count)], [0] * count
    for path in paths:
        write(path, 0)
    by_path, by_number = counted(lambda path: int(read(path))), counted(lambda n: int(read(f"{n}.{suffix}")))
    pooled = counted(lambda n: int(on_a_pool(read, f"{n}.{suffix}")))
    from_a_pool = counted(lambda path, _: int(read(path)))
    with ThreadPoolExecutor(3) as threads:
        for edited, runs in (None, count), (None, 0), (count - 3, 1):
            if edited:
                write(paths[edited], 7)
                expected[edited] = 7
            assert (list(map(by_path, paths)), ran()) == (expected, runs)
            assert (list(map(by_number, range(count))), ran()) == (expected, runs)
            assert (list(map(pooled, range(count))), ran()) == (expected, runs)
            assert (list(threads.map(from_a_pool, paths, paths)), ran()) == (expected, runs)


@pytest.mark.core
@pytest.mark.parametrize("how", ["a mask beside its photo", "imported by name", "imported inside", "absent at first"])
def test_a_native_readers_file_counts_however_its_name_is_made(how, ran):
    cv2 = pytest.importorskip("cv2")
    imread = cv2.imread

    def imported_inside(path):
        from cv2 import imread

        return imread(path[:-4] + ".png").max()

    read = {
        "a mask beside its photo": lambda path: cv2.imread(path).max() + cv2.imread(path.replace("jpg", "png")).max(),
        "imported by name": eval("lambda path: imread(path.replace('jpg', 'png')).max()", {"imread": imread}),
        "imported inside": imported_inside,
        "absent at first": lambda path: 0 if cv2.imread(path.replace("jpg", "png")) is None else 9,
    }[how]
    read = counted(read)
    Image.new("L", (800, 800)).save("0.jpg")
    if how != "absent at first":
        write_image("0.png", 0)
    assert (read("0.jpg"), read("0.jpg"), ran()) == (0, 0, 1)
    write_image("0.png", 9)
    assert (read("0.jpg"), read("0.jpg"), ran()) == (9, 9, 1) and cv2.imread is imread


def test_a_file_that_is_mapped_counts(ran):
    read = counted(lambda n: int(torch.from_file(f"{n}.bin", size=1, dtype=torch.uint8)))
    for value in 1, 2:
        Path("0.bin").write_bytes(bytes([value]))
        assert (read(0), read(0), ran()) == (value, value, 1)


@pytest.mark.core
def test_a_databases_log_counts(ran):
    write_database("labels.db", 0)
    read = counted(read_database)
    with closing(sqlite3.connect("labels.db", isolation_level=None)) as editor:
        editor.execute("pragma journal_mode=wal")
        for value in 1, 2:
            editor.execute("update t set x = ?", [value])
            assert (read("labels.db"), read("labels.db"), ran()) == (value, value, 1)


@pytest.mark.core
@pytest.mark.parametrize(
    "read",
    [
        lambda: os.environ.get("SETTING"),
        lambda: os.getenv("SETTING"),
        lambda: "SETTING" in os.environ and os.environ["SETTING"] or None,
        lambda: dict(os.environ).get("SETTING"),
        lambda: os.path.expandvars("$SETTING").replace("$SETTING", "") or None,
    ],
)
def test_an_environment_variable_counts(read, monkeypatch, ran):
    read = counted(read)
    assert (read(), read(), ran()) == (None, None, 1)
    for value in "ab":
        monkeypatch.setenv("SETTING", value)
        assert (read(), read(), ran()) == (value, value, 1)


def test_the_command_line_and_autocast_count(monkeypatch, ran):
    read = counted(lambda: (sys.argv[-1], (torch.ones(1, 1) @ torch.ones(1, 1)).dtype))
    for word in "ab":
        monkeypatch.setattr(sys, "argv", ["train.py", word])
        assert (read(), read(), ran()) == ((word, torch.float32), (word, torch.float32), 1)
    with torch.autocast("cpu"):
        assert read() == ("b", torch.bfloat16)


@pytest.mark.core
def test_a_file_that_a_function_imported_by_name_looks_for_counts(ran):
    labelled = counted(lambda n: exists(f"{n}.txt"))
    assert (labelled(0), labelled(0), ran()) == (False, False, 1)
    Path("0.txt").touch()
    assert labelled(0)


MEMOISERS = {
    "lru_cache": functools.lru_cache,
    "cache": functools.cache,
    "per_worker": lambda helper: functools.partial(list, per_worker(helper)),
}


@pytest.mark.core
@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("memoise", MEMOISERS)
def test_a_table_that_a_helper_reads_once_counts_for_every_call(memoise, used_before, ran):
    def new_run():
        labels = MEMOISERS[memoise](lambda: json.loads(Path("labels" + os.extsep + "json").read_text()))
        if used_before:
            labels()
        return list(map(counted(lambda n: labels()[n]), range(4)))

    for table in [0, 0, 0, 0], [0, 0, 1, 0]:
        Path("labels.json").write_text(str(table))
        assert (new_run(), ran()) == (table, 4)
        assert (new_run(), ran()) == (table, 0)


def test_a_helpers_value_that_the_program_changes_counts(ran):
    settings = functools.cache(lambda: {"size": 1})
    scaled = counted(lambda n: n * settings()["size"])
    assert (scaled(2), scaled(2), ran()) == (2, 2, 1)
    settings()["size"] = 5
    assert (scaled(2), scaled(2), ran()) == (10, 10, 1)


def test_a_result_from_a_table_that_has_since_changed_isnt_passed_to_the_next_run():
    def new_run():
        labels = functools.cache(lambda: json.loads(Path("labels" + os.extsep + "json").read_text()))
        return counted(lambda n: labels()[n])

    Path("labels.json").write_text("[0, 0]")
    assert (read := new_run())(0) == 0
    Path("labels.json").write_text("[1, 1]")
    assert (read(1), new_run()(1)) == (0, 1)


def test_a_pool_that_outlives_the_call_is_followed(ran):
    pool = functools.cache(lambda: ThreadPoolExecutor(1))
    read = counted(lambda n: pool().submit(Path(f"{n}.txt").with_suffix(".label").read_text).result())
    try:
        for text in "ab":
            for n in range(3):
                Path(f"{n}.label").write_text(text)
            assert (list(map(read, [0, 1, 2, 0, 1, 2])), ran()) == ([text] * 6, 3)
    finally:
        pool().shutdown()


def assert_uncached(function, change, why, ran):
    """`function` gives 1, and 2 after `change`. It runs each time, with one warning, unless it is called pure."""
    read = counted(function)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert read() == 1 and ran()
        assert (read(), ran()) == (1, 1)
        change()
        assert (read(), ran()) == (2, 1)
    [text] = [str(warning.message) for warning in said if warning.category is RuntimeWarning]
    assert why in text and "pure=True" in text
    read = counted(function, pure=True)
    assert (read(), read(), ran()) == (2, 2, 1)


@pytest.mark.core
def test_a_call_that_starts_a_program_isnt_stored(ran):
    Path("answer").write_text("1")
    command = [sys.executable, "-S", "-c", "print(open('answer').read())"]
    run = functools.partial(subprocess.check_output, command, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    assert_uncached(lambda: int(run()), lambda: Path("answer").write_text("2"), "another process", ran)


@pytest.mark.parametrize("kept_alive", [False, True])
def test_a_call_that_uses_the_network_isnt_stored(kept_alive, ran):
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, answer = "HTTP/1.1", b"1"

        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n" + self.answer)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        port = server.server_port
        connection = per_worker(lambda: http.client.HTTPConnection("127.0.0.1", port, timeout=20))

        def download():
            connection.request("GET", "/")
            answer = int(connection.getresponse().read())
            if not kept_alive:
                connection.close()
            return answer

        try:
            assert_uncached(download, lambda: setattr(Handler, "answer", b"2"), "the network", ran)
        finally:
            connection.close()
            server.shutdown()


def test_a_call_that_hands_work_to_a_running_thread_isnt_stored(monkeypatch, ran):
    questions, answers = queue.Queue(), queue.Queue()
    monkeypatch.setattr(queue, "ours", (questions, answers), raising=False)  # as a library would hold them

    def serve():
        for name in iter(questions.get, None):
            answers.put(int(Path(name).with_suffix(".txt").read_text()))

    Path("label.txt").write_text("1")
    threading.Thread(target=serve).start()
    try:
        ask = eval("lambda: queue.ours[0].put('label') or queue.ours[1].get(timeout=20)", {"queue": queue})
        assert_uncached(ask, lambda: Path("label.txt").write_text("2"), "another thread", ran)
    finally:
        questions.put(None)


@pytest.mark.core
def test_a_call_that_reads_a_file_which_cant_be_named_isnt_stored(ran):
    readers = {"png": pytest.importorskip("cv2").imread}
    write_image("0.png", 1)
    read = lambda number=0: int(readers["png"](f"{number}.png").max())  # noqa: E731
    assert_uncached(read, lambda: write_image("0.png", 2), "native code", ran)


@pytest.mark.parametrize("memoise", MEMOISERS)
def test_a_helper_that_reads_a_file_which_cant_be_named_counts_by_its_value(memoise):
    readers = {"png": pytest.importorskip("cv2").imread}
    for value in 1, 2:
        write_image("0.png", value)
        table = MEMOISERS[memoise](lambda number=0: [int(readers["png"](f"{number}.png").max())])
        assert list(map(counted(lambda n, table=table: n * table()[0]), range(4))) == [n * value for n in range(4)]


def test_a_pure_function_may_be_called_by_another(ran):
    download = cached(lambda: os.system("exit 0"), pure=True)
    read = counted(lambda: download() + 1)
    assert (read(), read(), ran()) == (1, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_native_readers_in_workers_are_stored_and_raise_no_alarm(strategy, tmp_path, witness):
    variables = {"imread": pytest.importorskip("cv2").imread, "folder": str(tmp_path), "__name__": "__main__"}
    read = cached(eval("lambda n: int(imread(f'{folder}/{n}.png').max())", variables))
    for n in range(100):
        write_image(f"{n}.png", n)
    loader = WinTorchDL(Items(lambda n: witness(read(n)), 100), 4, strategy=strategy, num_workers=2)
    assert values(started(loader)) == list(range(100)) and Store().usage()[0] == 100
    witness.confirm(strategy)
    write_image("77.png", 0)
    assert values(loader) == [n * (n != 77) for n in range(100)] and loader.plan.strategy == strategy


def test_a_class_in_rust_and_a_folder_of_parts_count(ran):
    safetensors, parquet = pytest.importorskip("safetensors.numpy"), pytest.importorskip("pyarrow.parquet")
    words = counted(lambda n: safetensors.safe_open(f"{n}.tensors", "np").get_tensor("x")[0])
    parts = counted(lambda n: parquet.read_table(f"table{n}")["x"][0].as_py())
    Path("table0").mkdir()
    for value in 1, 2:
        safetensors.save_file({"x": np.array([value])}, "0.tensors")
        pd.DataFrame({"x": [value]}).to_parquet("table0/part.parquet")
        assert (words(0), parts(0)) == (value, value) and ran()
        assert (words(0), parts(0), ran()) == (value, value, 0)


def test_what_a_call_writes_for_itself_is_no_input(ran):
    def convert(n):
        with tempfile.TemporaryDirectory() as folder:
            np.save(f"{folder}/copy.npy", np.load(f"{n}.npy"))
            np.save(f"small{n}.npy", np.load(f"{folder}/copy.npy"))
        pd.DataFrame({"n": [n]}).to_csv(f"log{n // 10}.csv", mode="a")
        return n

    convert = counted(convert)
    for n in range(3):
        np.save(f"{n}.npy", [n])
    assert (list(map(convert, [0, 1, 2] * 2)), ran()) == ([0, 1, 2] * 2, 3)
    Path("small1.npy").unlink()
    assert (list(map(convert, range(3))), ran()) == ([0, 1, 2], 1) and exists("small1.npy")


@linux_only  # which counts the bytes
def test_a_reader_that_is_held_in_an_attribute_explains_only_the_file_that_it_is_given(ran):
    data = SimpleNamespace(loader=pytest.importorskip("cv2").imread)
    Image.effect_noise((400, 400), 50).save("0.jpg")
    photo = counted(lambda path: data.loader(path).shape)
    assert (photo("0.jpg"), photo("0.jpg"), ran()) == ((400, 400, 3), (400, 400, 3), 1)
    write_image("0.png", 1)
    mask = lambda path="0.jpg": int(data.loader(path.replace("jpg", "png")).max())  # noqa: E731
    assert_uncached(mask, lambda: write_image("0.png", 2), "native code", ran)
