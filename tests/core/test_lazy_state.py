"""Items that open a handle or a connection, make a generator, or write what no item reads."""

import collections
import hashlib
import random
import socket
import socketserver
import sys
import threading
import time
import types
import weakref
import zlib

import pandas as pd
import pytest
import torch
from support import PROCESSES, WORKERS, Items, linux_only, started, values

from winloaders import WinTorchDL, WorkerFallbackWarning


def loader(data, strategy, **keywords):
    return started(WinTorchDL(data, 4, strategy=strategy, num_workers=2, **keywords))


class Signed(Items):
    """A few late items use a signer, of which the class has a default."""

    def __init__(self, make, signer=None):
        super().__init__(make, 400)
        self.signer = signer

    def __getitem__(self, index):
        if index % 200 != 150:
            return self.make(0)
        if self.signer is None:
            self.signer = hashlib.md5()
        return self.make(int.from_bytes(self.signer.digest()[:4], "big"))


class Packed(Signed):
    """The same, with the default in a dict."""

    def __init__(self, make, signer=None):
        super().__init__(make)
        self.parts = {"packer": signer} if signer else {}

    def __getitem__(self, index):
        if index % 200 != 150:
            return self.make(0)
        if "packer" not in self.parts:
            self.parts["packer"] = zlib.compressobj(9)
        packer = self.parts["packer"].copy()
        return self.make(len(packer.compress(bytes(index)) + packer.flush()))


@pytest.mark.slow
@pytest.mark.parametrize("kind, given", [(Signed, lambda: hashlib.md5(b"key")), (Packed, lambda: zlib.compressobj(0))])
def test_a_default_never_takes_the_place_of_what_the_user_passed_in(kind, given, witness):
    data = kind(witness, given())
    with pytest.warns(WorkerFallbackWarning, match="(signer|packer).* can't be pickled"):
        assert values(loader(data, "spawn")) == [data[index] for index in range(400)]


@pytest.mark.parametrize("kind", [Signed, Packed])
def test_a_default_that_a_late_item_has_made_is_made_again_in_the_workers(kind, witness):
    data = kind(witness)
    expected = [data[index] for index in range(400)]
    assert values(loader(data, "spawn")) == expected and witness.confirm("spawn")


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            time.sleep(0.002)
            self.wfile.write(line)


@pytest.fixture
def server():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as running:
        running.daemon_threads, running.block_on_close = True, False
        (thread := threading.Thread(target=running.serve_forever, args=(0.02,))).start()
        yield running.server_address
        running.shutdown()
        thread.join()
    for holder in vars(sys).pop("kept_connections", {}).values():
        holder.close()


def ask(connection, index):
    connection.sendall(b"%04d\n" % index)
    return int(connection.recv(5, socket.MSG_WAITALL))


class InALibrary(Items):
    """Its connection is kept where a library would, out of the pipeline's reach."""

    def __getitem__(self, index):
        kept = vars(sys).setdefault("kept_connections", {})
        if self.address not in kept:
            kept[self.address] = socket.create_connection(self.address, 5)
        return self.make(ask(kept[self.address], index))


class Session:
    """As a library's would, it keeps a connection for each thread, and none in a pickle."""

    def __init__(self):
        self.own = threading.local()

    def __reduce__(self):
        return Session, ()


class InASession(Items):
    def __getitem__(self, index):
        if not hasattr(self.session.own, "connection"):
            self.session.own.connection = socket.create_connection(self.address, 5)
        return self.make(ask(self.session.own.connection, index))


@linux_only
@pytest.mark.parametrize("kind", [InALibrary, InASession])
def test_forked_workers_never_share_a_connection_that_our_items_opened(kind, server, witness):
    data = kind(witness)
    data.address, data.session = server, Session()
    dl = loader(data, "auto")
    assert [values(dl) for _ in range(3)] == [list(range(64))] * 3
    assert dl.plan.strategy == "spawn" and "forked workers would share" in dl.plan.reason and witness.confirm("spawn")
    for connection in vars(data.session.own).values():
        connection.close()


class Jitter(Items):
    draws = None

    def __getitem__(self, index):
        if index >= self.first and self.draws is None:
            self.draws = random.Random(1)
        return self.make(self.draws.random() if index >= self.first else 0.0)


@pytest.mark.parametrize("strategy", WORKERS)
@pytest.mark.parametrize("first", [0, 42])
def test_a_generator_that_an_item_makes_gives_the_values_of_serial_loading(first, strategy, witness):
    def two_epochs(strategy):
        torch.manual_seed(0)
        (data := Jitter(witness)).first = first
        dl = loader(data, strategy)
        return values(dl), values(dl)

    assert two_epochs(strategy) == two_epochs("serial") and witness.confirm(strategy)


class Columns(Items):
    def __init__(self, make):
        super().__init__(make)
        self.table = pd.DataFrame({"size": range(64), "name": "rose"})
        self.views = [self.table["size"] for _ in range(40)]

    def __getitem__(self, index):
        return self.make(int(self.table[["size"]].loc[index, "size"] + 0 * self.table["size"].iloc[0]))


class Timed(Items):
    def __init__(self, make):
        super().__init__(make)
        self.seconds = collections.Counter(reading=0.0)

    def __getitem__(self, index):
        began = time.perf_counter()
        self.seconds["reading"] += time.perf_counter() - began
        return self.make(index)


class Owner(Items):
    """A helper points back at it weakly."""

    def __init__(self, make):
        super().__init__(make)
        self.helper = types.SimpleNamespace(owner=weakref.proxy(self))

    def __getitem__(self, index):
        return self.helper.owner.make(index)


FILLS_A_SERIES = pytest.mark.xfail(
    int(pd.__version__.split(".")[0]) < 3, reason="the watch still looks inside a library's objects in a long list"
)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", PROCESSES)
@pytest.mark.parametrize("kind", [pytest.param(Columns, marks=FILLS_A_SERIES), Timed, Owner])
def test_what_stock_workers_load_gets_processes_and_no_warning(kind, strategy, witness):
    dl = loader(kind(witness), strategy)
    assert [values(dl) for _ in range(3)] == [list(range(64))] * 3
    assert dl.plan.strategy == strategy and witness.confirm(strategy)
