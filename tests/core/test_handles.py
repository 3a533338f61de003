"""Each worker opens its own files, archives and databases, and never for writing."""

import bz2
import gzip
import io
import os
import sqlite3
import sys
import tarfile
import threading
import time
import zipfile
from contextlib import ExitStack, closing

import numpy as np
import pytest
from support import Items, linux_only, posix_only, started, values

from winloaders import WinTorchDL, WorkerFallbackWarning
from winloaders.core.system.frames import thread_frames

pytestmark = pytest.mark.core
RECORDS = b"".join(b"%04d" % (7 * index) for index in range(64))


def seek_and_read(file):
    lock = threading.Lock()

    def read(index):
        with lock:
            file.seek(4 * index)
            time.sleep(0.001)
            return int(file.read(4))

    return read


def binary_file(path, own):
    path.write_bytes(RECORDS)
    return seek_and_read(own(path.open("rb", buffering=0)))


def text_file(path, own):
    path.write_bytes(RECORDS)
    return seek_and_read(own(path.open(encoding="ascii")))


def gzip_file(path, own):
    path.write_bytes(gzip.compress(RECORDS))
    return seek_and_read(own(gzip.open(path)))


def bz2_file(path, own):
    path.write_bytes(bz2.compress(RECORDS))
    return seek_and_read(own(bz2.open(path)))


def zip_archive(path, own):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for index in range(64):
            archive.writestr(str(index), str(7 * index))
    archive = own(zipfile.ZipFile(path))
    return lambda index: int(archive.read(str(index)))


def tar_archive(path, own):
    with tarfile.open(path, "w:gz") as archive:
        for index in range(64):
            (member := tarfile.TarInfo(str(index))).size = 4
            archive.addfile(member, io.BytesIO(RECORDS[4 * index :]))
    archive = own(tarfile.open(path))  # noqa: SIM115
    return lambda index: int(archive.extractfile(str(index)).read())


def npz_archive(path, own):
    np.savez(path, **{str(index): 7 * index for index in range(64)})
    arrays = own(np.load(f"{path}.npz"))
    return lambda index: int(arrays[str(index)])


def sales(path, own):
    database = own(closing(sqlite3.connect(path)))
    database.execute("create table sales (id, price)")
    database.executemany("insert into sales values (?, ?)", [(index, 7 * index) for index in range(64)])
    database.commit()
    database.row_factory = sqlite3.Row
    return database


class Prices:
    def __init__(self, database):
        self.cursor = database.cursor()

    def __call__(self, index):
        return self.cursor.execute("select price from sales where id = ?", [index]).fetchall()[0]["price"]


def sqlite_cursor(path, own):
    return Prices(sales(path, own))


def hdf5_dataset(path, own):
    h5py = pytest.importorskip("h5py", exc_type=ImportError)
    with h5py.File(path, "w") as file:
        file["group/values"] = 7 * np.arange(64)
    group = own(h5py.File(path))["group"]
    return lambda index: int(group["values"][index])


def lmdb_environment(path, own):
    lmdb = pytest.importorskip("lmdb", exc_type=ImportError)
    path = path.with_name("records")  # on Windows, lmdb takes only ASCII names
    with lmdb.open(str(path), map_size=2**20) as environment, environment.begin(write=True) as transaction:
        for index in range(64):
            transaction.put(b"%d" % index, b"%d" % (7 * index))
    environment = own(lmdb.open(str(path), readonly=True, lock=False))

    def read(index):
        with environment.begin() as transaction:
            return int(transaction.get(b"%d" % index))

    return read


def memmap_slice(path, own):
    np.save(f"{path}.npy", np.stack([np.zeros(80, int), 7 * (79 - np.arange(80)) - 56], axis=1))
    column = np.load(f"{path}.npy", mmap_mode="r+")[71:7:-1, 1]
    return lambda index: int(column[index])


KINDS = [
    *(binary_file, text_file, gzip_file, bz2_file, zip_archive, tar_archive, npz_archive),
    *(sqlite_cursor, hdf5_dataset, lmdb_environment, memmap_slice),
]


@pytest.fixture
def own():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["spawn", "threads"])
@pytest.mark.parametrize("kind", KINDS)
def test_workers_open_their_own(kind, strategy, tmp_path, own, witness):
    data = Items(Witnessed(kind(tmp_path / "data é", own), witness))
    first, second = (started(WinTorchDL(data, 4, strategy=strategy, num_workers=2)) for _ in range(2))
    for batches in zip(*zip(first, second)):
        assert values(batches) == list(range(0, 448, 7))
    witness.confirm(strategy)


class Witnessed:
    def __init__(self, read, witness):
        self.read, self.witness = read, witness

    def __call__(self, index):
        return self.witness(self.read(index))


@linux_only
def test_a_job_with_an_open_handle_is_never_forked(tmp_path, own):
    data = Items(binary_file(tmp_path / "data", own))
    assert started(WinTorchDL(data, 4, num_workers=2)).plan.strategy == "spawn"
    with pytest.warns(WorkerFallbackWarning, match="file.* is open"):
        assert started(WinTorchDL(data, 4, strategy="fork", num_workers=2)).plan.strategy == "spawn"


def test_a_worker_cant_write_to_a_database(tmp_path, own):
    database, main = sales(tmp_path / "sales.db", own), os.getpid()

    def make(index):
        if os.getpid() != main:
            with pytest.raises(sqlite3.OperationalError, match="readonly"):
                database.execute("delete from sales")
        return database.execute("select count(*) from sales").fetchone()[0]

    assert values(started(WinTorchDL(Items(make), 4, strategy="spawn", num_workers=2))) == [64] * 64


def test_a_file_that_is_open_for_writing_stays_in_the_main_process(tmp_path, own):
    log = own((tmp_path / "log").open("w"))
    log.write("kept")
    dl = WinTorchDL(Items(lambda index: index + log.closed), 4, strategy="spawn", num_workers=2)
    with pytest.warns(WorkerFallbackWarning, match="log.* is open for writing"):
        assert values(dl) == list(range(64))
    log.flush()
    assert dl.plan.strategy == "threads" and (tmp_path / "log").read_text() == "kept"


@pytest.mark.parametrize("where", [":memory:", "uncommitted"])
def test_a_database_that_only_this_thread_can_see_ends_serial(where, tmp_path, own):
    database = sales(where if where == ":memory:" else tmp_path / "sales.db", own)
    database.execute("update sales set price = id")
    dl = WinTorchDL(Items(Prices(database)), 4, strategy="spawn", num_workers=2)
    with pytest.warns(WorkerFallbackWarning):
        assert values(dl) == list(range(64))
    assert dl.plan.strategy == "serial"


@pytest.mark.parametrize("strategy", ["spawn", "threads"])
@pytest.mark.parametrize("newline", [None, "", "\n", "\r", "\r\n"])
@pytest.mark.parametrize("read", [0, 99])
def test_a_text_file_splits_its_lines_as_it_was_opened_to(read, newline, strategy, tmp_path, own, witness):
    (tmp_path / "corpus").write_bytes(b"a\rb\r\nc\nd")
    (data := Lines(witness)).file = own(open(tmp_path / "corpus", newline=newline))  # noqa: SIM115
    data.file.read(read)
    batches = list(started(WinTorchDL(data, 4, collate_fn=list, strategy=strategy, num_workers=2)))
    assert [lines for batch in batches for lines in batch] == [data[index] for index in range(64)]
    witness.confirm(strategy)


class Lines(Items):
    def __getitem__(self, index):
        self.file.seek(0)
        return self.make(self.file.readlines() if index > 40 else [])


@posix_only
@pytest.mark.parametrize("kind", [binary_file, sqlite_cursor, hdf5_dataset, memmap_slice])
@pytest.mark.filterwarnings("ignore::winloaders.errors.WorkerFallbackWarning")
def test_a_file_that_was_replaced_since_it_was_opened_gives_the_old_data(kind, tmp_path, own):
    (tmp_path / "old").mkdir()
    read = kind(tmp_path / "old" / "data", own)
    [file] = (tmp_path / "old").iterdir()
    (tmp_path / "new").write_bytes(bytes(file.stat().st_size))
    os.replace(tmp_path / "new", file)
    data = Items(lambda index: read(index) if index > 40 else 7 * index)
    dl = started(WinTorchDL(data, 4, strategy="spawn", num_workers=2))
    assert values(dl) == list(range(0, 448, 7))
    assert dl.plan.strategy in (["spawn"] if kind is memmap_slice else ["threads", "serial"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [binary_file, text_file])
@pytest.mark.parametrize("strategy", ["threads", "spawn"])
def test_a_second_loader_leaves_alone_a_file_that_threads_are_reading(kind, strategy, tmp_path, own):
    (path := tmp_path / "data").write_bytes(RECORDS)
    file, intruders = own(path.open("rb", buffering=0) if kind is binary_file else path.open()), []

    def read(index):
        file.seek(4 * (index % 64))
        time.sleep(0.004)
        return int(file.read(4))

    def watch(frame, event, function):
        if event == "c_call" and getattr(function, "__self__", None) is file and function.__name__ in ("seek", "tell"):
            others = [top for thread, top in thread_frames().items() if thread != threading.get_ident()]
            intruders.extend(frame.f_code.co_name for top in others if top.f_code is read.__code__)

    first = iter(started(WinTorchDL(Items(read, 256), 4, strategy="threads", num_workers=2, prefetch_factor=32)))
    batches = [next(first) for _ in range(6)]
    sys.setprofile(watch)
    try:
        second = list(WinTorchDL(Items(read, 24), 4, strategy=strategy, num_workers=2))
    finally:
        sys.setprofile(None)
    assert values([*batches, *first]) == 4 * list(range(0, 448, 7)) and values(second) == list(range(0, 168, 7))
    assert not intruders
