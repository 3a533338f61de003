"""The store on disk, with real writers, kills and damage."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from support import eventually, posix_only, run_python

from winloaders import cli
from winloaders.cache.file_lock import file_lock
from winloaders.cache.store import Store
from winloaders.core.system.file_versions import file_version, wait_until_settled

pytestmark = pytest.mark.core
WRITER = """
import sys
from winloaders.cache.store import Store
from winloaders.core.job.clock import clock
clock.run = 0
store, mark = Store(), sys.argv[1].encode()
for number in range(100_000):
    store.put(number % int(sys.argv[2]), 1, mark * 300_000)
"""


def write_until_killed(keys, done):
    command = [sys.executable, "-c", WRITER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        subprocess.Popen([*command, "a", keys], **pipes) as first,
        subprocess.Popen([*command, "b", keys], **pipes) as second,
    ):
        try:
            assert eventually(done, 60) and first.poll() is None is second.poll()
        finally:
            first.kill(), second.kill()


def test_two_writers_and_a_kill_leave_whole_entries():
    store, seen = Store(), set()

    def both_were_read():
        seen.update(bytes(entry) for key in range(3) if (entry := store.get(key, 1)) is not None)
        return len(seen) > 1 and store.usage()[0] >= 3

    write_until_killed("3", both_were_read)
    assert both_were_read() and seen == {b"a" * 300_000, b"b" * 300_000}
    store.clear()
    assert not store.folder.exists()


FILLER = """
import os, sys, time
from winloaders.cache.store import Store
from winloaders.core.job.clock import clock
clock.run = 0  # they are one run
store, (name, folder) = Store(), sys.argv[1:]
open(f"{folder}/{name}", "w").close()
while len(os.listdir(folder)) < 4:  # so that all start together
    time.sleep(0.001)
print(sum(store.put((name, number), 1, bytes(5000)) for number in range(400)))
"""


@pytest.mark.parametrize("room, kept", [(4000, 1600), (1000, 1000)])
def test_several_writers_keep_a_true_ledger(room, kept, tmp_path, monkeypatch):
    monkeypatch.setenv("WINLOADERS_CACHE_GB", str((2 * room + 1) * 4096 / 1e9))  # an entry takes two units
    with ThreadPoolExecutor(4) as threads:
        writers = list(threads.map(lambda name: run_python("-c", FILLER, name, tmp_path), "abcd"))
    store = Store()
    assert sum(int(writer.stdout) for writer in writers) == store.usage()[0] == kept
    assert (store.folder / "ledger").stat().st_size == 2 * kept


def test_a_writer_that_has_stopped_holds_up_no_reader_and_no_writer_for_long():
    (store := Store()).put("rose", 1, b"red")
    with file_lock(store.folder / "lock"):
        assert bytes(store.get("rose", 1)) == b"red" and not store.put("iris", 1, b"blue")
    assert store.put("iris", 1, b"blue")


def test_a_folder_that_cant_be_written_is_refused_at_the_first_try(monkeypatch):
    """As where Windows denies access: the folder exists, and `os.access` calls it writable."""
    (store := Store()).put("rose", 1, b"red")
    tries, real_open = [], os.open

    def deny(path, flags, *rest, **keywords):
        if str(path).startswith(str(store.folder)) and flags & (os.O_WRONLY | os.O_RDWR):
            tries.append(path)
            assert len(tries) < 100, "it keeps trying"
            raise PermissionError(errno.EACCES, "Access is denied")
        return real_open(path, flags, *rest, **keywords)

    monkeypatch.setattr(os, "open", deny)
    assert "can't be written (Access is denied)" in store.problem() and len(tries) == 1
    assert not store.put("iris", 1, b"blue") and bytes(store.get("rose", 1)) == b"red"


def test_a_full_store_keeps_what_this_run_uses(monkeypatch):
    monkeypatch.setenv("WINLOADERS_CACHE_GB", "0.01")
    store = Store()
    write_until_killed("1000", store.problem)
    entries = set(store.folder.rglob("*.entry"))
    assert 0 < store.usage()[1] <= 1e7 and "limit of 0.01 GB" in store.problem()
    assert not store.put("more", 1, bytes(10**6)) and set(store.folder.rglob("*.entry")) == entries

    for entry in entries:  # by hand, so the ledger still has them
        entry.unlink()
    os.utime(store.folder / "ledger", (0, 0))
    assert store.put("more", 1, bytes(10**6))


def test_a_full_store_drops_what_has_gone_longest_unused(monkeypatch):
    monkeypatch.setenv("WINLOADERS_CACHE_GB", str(20.5 * 4096 / 1e9))
    store = Store(group="old")
    for key in range(20):
        store.put(key, 1, b"old")
        os.utime(store._place(key, 1)[0], (key + 1, key + 1))
    assert store.get(0, 1) is not None and all(Store().put(key, 1, b"new") for key in range(5))
    kept = [key for key in range(20) if os.path.exists(store._place(key, 1)[0])]
    assert kept == [0, *range(7, 20)] and not store.problem()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:20], lambda data: data[:-1], lambda data: data * 2]
)
def test_a_damaged_entry_is_absent_and_is_mended(damage):
    (store := Store()).put("rose", 1, b"red")
    [entry] = store.folder.rglob("*.entry")
    whole = entry.read_bytes()
    for data in damage(whole), *(whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))):
        entry.write_bytes(data)
        assert store.get("rose", 1) is None
    assert store.put("rose", 1, b"red") and bytes(store.get("rose", 1)) == b"red"


def test_a_disk_that_fails_costs_nothing(tmp_path):
    with mock.patch("os.replace", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        assert not Store().put("rose", 1, b"red") and Store().usage() == (0, 0)
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file" / "inside")
    assert not store.put("rose", 1, b"red") and store.get("rose", 1) is None and "can't be written" in store.problem()


@posix_only
def test_a_write_that_is_cut_short_leaves_nothing():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    run_python("-B", "-c", f"from winloaders.cache.store import *; {limit}; assert not Store().put(1, 1, bytes(10**5))")
    assert Store().usage() == (0, 0)


def test_a_generation_ends_once_however_many_ask():
    store = Store(group="function")
    assert store.put("key", 0, b"data") and store.generation() == 0
    seen = []
    for ended in 0, 0, 1, 0, 1:
        store.renew(ended)
        seen.append(store.generation())
    assert seen == [1, 1, 2, 2, 2]


@posix_only
def test_it_is_private():
    (store := Store()).put("rose", 1, b"red")
    assert not any(path.stat().st_mode & 0o077 for path in (store.folder, *store.folder.rglob("*.entry")))
    with mock.patch("os.geteuid", return_value=os.geteuid() + 1):
        assert store.get("rose", 1) is None and not store.put("iris", 1, b"") and "another user" in store.problem()


def test_a_file_that_is_written_again_at_once_gets_another_version(tmp_path):
    for _ in range(10):
        (file := tmp_path / "file").write_text("one")
        wait_until_settled(before := file_version(file))
        file.write_text("two")
        assert file_version(file) != before
    os.utime(file, (later := time.time() + 10**6, later))
    wait_until_settled(file_version(file))  # a time in the future isn't waited for


def test_the_command_shows_the_size_and_clears_only_our_files(tmp_path, capsys, monkeypatch):
    (store := Store(tmp_path)).put("rose", 1, bytes(2 * 10**6))
    [entry] = store.folder.rglob("*.entry")
    theirs = [folder / "notes.entry" for folder in (tmp_path, store.folder, entry.parent)]
    for file in theirs:
        file.touch()
    assert cli.main(["cache", str(tmp_path)]) == 0 and "2.0 MB of at most 10 GB" in capsys.readouterr().out
    assert cli.main(["cache", str(tmp_path), "--clear"]) == 0 and "0 entries" in capsys.readouterr().out
    assert not entry.exists() and all(file.exists() for file in theirs)
    monkeypatch.setenv("WINLOADERS_CACHE_GB", "lots")
    assert cli.main(["cache"]) == 1 and "WINLOADERS_CACHE_GB='lots' is not valid" in capsys.readouterr().err
