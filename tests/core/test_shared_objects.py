"""Objects that can't be pickled: each spawned worker makes its own, or threads take turns on the calls alone."""

import argparse
import hashlib
import http.server
import importlib
import operator
import os
import sys
import threading
import time
import types

import pytest
from support import Items, children, eventually, started, values

from winloaders import WinTorchDL, WorkerFallbackWarning, shutdown

# A stand-in for a native library. Its state is in a file's position, where no walk of Python's objects sees it.
NATIVE = """
import os, time
class Reader:
    __slots__ = ("descriptor",)
    def __init__(self, path): self.descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    def __reduce__(self): raise TypeError("cannot pickle 'Reader' object")
    def seek(self, position): return os.lseek(self.descriptor, position, 0)
    def go_to(self, position): os.lseek(self.descriptor, position, 0)
    def read(self): return os.read(self.descriptor, 1)[0]
    def __getitem__(self, position):
        self.seek(position)
        time.sleep(0.001)  # two threads at once would read each other's byte
        return self.read()
def read_natively(reader, position):
    if type(reader) is not Reader: raise TypeError("expected a Reader")
    return reader[position]
"""
COUNT = 64


@pytest.fixture
def native(monkeypatch):
    module = types.ModuleType("native")
    module.__file__ = "site-packages/native.py"
    exec(NATIVE, vars(module))
    monkeypatch.setitem(sys.modules, "native", module)
    return module


@pytest.fixture
def reader(native, tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(COUNT)))
    made = native.Reader(tmp_path / "bytes")
    yield made
    os.close(made.descriptor)


class Decoded:
    """Each item uses `part`, and then waits for its decoder."""

    def __init__(self, part, use):
        self.part, self.use = part, use

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        value = self.use(self.part, index)
        decode()
        return value


def decode():
    time.sleep(0.004)


@pytest.fixture
def most_at_once(monkeypatch):
    """Gives the most items that were in `decode` at one time, since it was last asked."""
    spans, sleep = [], time.sleep

    def noting(seconds):
        began = time.perf_counter()
        sleep(seconds)
        if seconds == 0.004:
            spans.append((began, time.perf_counter()))

    def most():
        found = max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)
        spans.clear()
        return found

    monkeypatch.setattr(time, "sleep", noting)
    return most


def two_epochs(data, most_at_once):
    loader = started(WinTorchDL(data, 4, strategy="threads", num_workers=4))
    assert values(loader) == list(range(COUNT))
    most_at_once()
    assert values(loader) == list(range(COUNT)) and loader.plan.strategy == "threads"
    return loader, most_at_once()


@pytest.mark.core
def test_only_the_calls_on_a_shared_object_are_locked(reader, most_at_once):
    loader, at_once = two_epochs(Decoded(reader, operator.getitem), most_at_once)
    assert at_once > 1 and "dataset.part (Reader), so each call on it runs under a lock" in loader.plan.reason


def seek_and_read(reader, index):
    reader.seek(index)
    time.sleep(0.001)
    return reader.read()


def with_a_setter(reader, index):
    reader.go_to(index)
    time.sleep(0.001)
    return reader.read()


@pytest.mark.core
@pytest.mark.parametrize("use", [seek_and_read, with_a_setter])
def test_calls_that_belong_together_stay_together(use, reader, most_at_once):
    assert two_epochs(Decoded(reader, use), most_at_once)[1] == 1


def test_so_do_those_that_only_later_items_make(reader, most_at_once):
    def use(reader, index):
        return reader[index] if index < 24 else seek_and_read(reader, index)

    two_epochs(Decoded(reader, use), most_at_once)


@pytest.mark.parametrize("first", [0, 40])
def test_an_item_is_locked_whole_where_a_stand_in_wont_do(first, native, reader, most_at_once):
    read_natively = native.read_natively

    def use(reader, index):
        return reader[index] if index < first else read_natively(reader, index)

    loader, at_once = two_epochs(Decoded(reader, use), most_at_once)
    assert at_once == 1 and "each call" not in loader.plan.reason


def test_so_is_one_that_also_reaches_the_object_through_a_closure(reader, most_at_once):
    loader, at_once = two_epochs(Decoded(reader, lambda _, index: reader[index]), most_at_once)
    assert at_once == 1 and "each item runs under a lock" in loader.plan.reason


def test_a_thread_that_an_item_starts_uses_the_object_under_the_items_lock(reader, most_at_once):
    def use(reader, index):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(operator.getitem, reader, index).result()

    assert two_epochs(Decoded(reader, use), most_at_once)[1] == 1


class Fetcher:
    """Makes its client at the first item. Deep inside that is something that can't be pickled, as in boto3's."""

    def __init__(self, witness):
        self.client, self.witness = None, witness

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if self.client is None:
            self.client = argparse.ArgumentParser()
            self.client.set_defaults(context=hashlib.md5())
        return self.witness(index + 0 * self.client.get_default("context").digest_size)


def test_each_spawned_worker_makes_its_own_client(witness):
    loader = started(WinTorchDL(Fetcher(witness), 4, strategy="spawn", num_workers=2))
    for _ in range(3):
        assert values(loader) == list(range(COUNT)) and witness.confirm("spawn")


class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # so that a session keeps its connection
    disable_nagle_algorithm = True

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", len(self.path))
        self.end_headers()
        self.wfile.write(self.path.encode())

    def log_message(self, *arguments): ...


@pytest.mark.slow
def test_each_spawned_worker_has_its_own_session_of_a_module(witness, tmp_path, monkeypatch):
    source = "import requests\nsession = requests.Session()\nsession.trust_env = False\n"
    (tmp_path / "fetching.py").write_text(source + "def fetch(url): return int(session.get(url).text[1:])")
    monkeypatch.syspath_prepend(tmp_path)
    fetching = importlib.import_module("fetching")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server, fetching.session:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, fetch = f"http://127.0.0.1:{server.server_port}", fetching.fetch
        loader = started(WinTorchDL(Items(lambda n: witness(fetch(f"{url}/{n}"))), 4, strategy="spawn", num_workers=2))
        try:
            for _ in range(2):
                assert values(loader) == list(range(COUNT)) and witness.confirm("spawn")
        finally:
            server.shutdown()
            del sys.modules["fetching"]


def hashed(hasher, index):
    return index + 0 * len(hasher.hexdigest())


@pytest.mark.slow
@pytest.mark.restarts
def test_spawned_workers_leave_after_a_fallback_unless_another_loader_uses_them():
    def fall_back():
        loader = WinTorchDL(Decoded(hashlib.md5(), hashed), 4, strategy="spawn", num_workers=1)
        with pytest.warns(WorkerFallbackWarning, match="dataset.part"):
            assert values(loader) == list(range(COUNT)) and loader.plan.strategy == "threads"

    shutdown()
    fall_back()
    assert not children()
    other = started(WinTorchDL(Decoded(0, operator.add), 4, strategy="spawn", num_workers=1))
    workers = children()
    fall_back()
    assert eventually(lambda: children() == workers) and len(workers) == other.plan.num_workers
