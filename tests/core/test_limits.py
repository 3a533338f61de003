"""Memory, descriptors and start-up errors, with real limits where the OS has them and injected errors where not."""

import errno
import gc
import os
import re
import socket
import tempfile
import warnings
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from support import STRATEGIES, Items, eventually, linux_only, posix_only, started, values

import winloaders
from winloaders import WinTorchDL, WorkerFallbackWarning

ALL = list(range(64))


def spawned(data, size=4, count=2):
    return WinTorchDL(data, size, strategy="spawn", num_workers=count)


BROKEN_IMPORT = """
import os, sys
class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "torch":
            try:
                os.mkdir({first!r})
            except OSError:
                error = OSError("error loading cudnn_1455.dll")
                error.winerror = {winerror}
                raise error from None
if os.getenv("_WINLOADERS_WORKER"):
    sys.meta_path.insert(0, Finder())
"""


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.parametrize("winerror, one_starts", [(1455, False), (1455, True), (126, False), (126, True)])
def test_a_workers_start_up_traceback_reaches_the_user(winerror, one_starts, tmp_path, monkeypatch, witness, capfd):
    first = str(tmp_path / "first" if one_starts else tmp_path)
    (tmp_path / "sitecustomize.py").write_text(BROKEN_IMPORT.format(first=first, winerror=winerror))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    winloaders.shutdown()
    with pytest.warns((WorkerFallbackWarning, RuntimeWarning)) as caught:
        assert values(dl := started(spawned(Items(witness)))) == ALL
    winloaders.shutdown()
    assert (dl.plan.strategy, dl.plan.num_workers) == (("spawn", 1) if one_starts else ("threads", 2))
    [said] = [str(warning.message) for warning in caught]
    assert "Traceback" in said and "sitecustomize.py" in said and "cudnn_1455.dll" in said
    assert ("free some memory" in said) == (winerror == 1455) and capfd.readouterr().err == ""
    witness.confirm("spawn" if one_starts else "threads")


def test_a_full_temporary_folder_is_named(monkeypatch):
    winloaders.shutdown()
    monkeypatch.setattr(tempfile, "TemporaryFile", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.warns(WorkerFallbackWarning, match="(?s)No space left.*make room in the temporary folder"):
        assert values(spawned(Items(abs))) == ALL


@pytest.mark.slow
@posix_only
def test_a_descriptor_that_cant_be_sent_yet_is_sent_again(monkeypatch, witness):
    refusals, send = [errno.EMSGSIZE, errno.ENOBUFS, errno.EMSGSIZE], socket.send_fds

    def refuse_at_first(*arguments):
        if refusals:
            raise OSError(refusals.pop(), "Message too long")
        return send(*arguments)

    monkeypatch.setattr(socket, "send_fds", refuse_at_first)
    table = np.arange(10_000)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert values(started(spawned(Items(lambda index: witness(table[index]))))) == ALL
    assert not refusals and witness.confirm("spawn")


@pytest.mark.slow
@posix_only
def test_descriptors_are_bounded_for_many_loaders_and_many_arrays(witness):
    started(spawned(Items(abs), count=1))
    before, loaders = psutil.Process().num_fds(), []
    for start in range(30):
        table = np.arange(10_000) + start
        loaders.append(spawned(Items(lambda index, table=table: witness(table[index]), 32), count=1))
        assert values(started(loaders[-1])) == list(range(start, start + 32))
    assert values(loaders[0]) == list(range(32)) and psutil.Process().num_fds() - before <= 36

    tables = [np.full(2**24, number, np.uint8) for number in range(24)]
    batches = iter(started(spawned(Items(lambda index: witness(tables[index % 24][0]), 48), count=1)))
    seen = [next(batches) for _ in range(10)]
    assert psutil.Process().num_fds() - before <= 36
    assert values([*seen, *batches]) == list(range(24)) * 2 and witness.confirm("spawn")


@pytest.mark.slow
@posix_only
def test_the_last_descriptors_are_left_to_the_user(witness):
    import resource

    winloaders.shutdown()
    gc.collect()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    opened = [os.open(os.devnull, os.O_RDONLY) for _ in range(189 - psutil.Process().num_fds())]
    try:
        dl = started(spawned(Items(lambda index: witness(torch.full([9000], index))), count=4))
        for number, batch in enumerate(dl):
            for descriptor in [os.open(os.devnull, os.O_RDONLY) for _ in range(50)]:
                os.close(descriptor)
            assert batch[0, 0] == 4 * number
    finally:
        for descriptor in opened:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert "Only 1 could start" in dl.plan.reason and "may open" in dl.plan.reason and witness.confirm("spawn")


@pytest.mark.slow
@linux_only
def test_the_memory_of_large_batches_is_given_back_when_idle(witness):
    def shared_mib():
        family = [psutil.Process(), *psutil.Process().children()]
        maps = "".join(Path(f"/proc/{member.pid}/maps").read_text() for member in family)
        return sum(int(end, 16) - int(start, 16) for start, end in re.findall(r"(?m)^(\w+)-(\w+).*memfd", maps)) / 2**20

    dl = started(
        spawned(Items(lambda index: witness(torch.full([2**22], index)), 20), size=1)
    )  # more than the check takes
    for _ in range(2):
        ends, sizes = zip(*((int(batch[0, -1]), shared_mib()) for batch in dl))
        assert ends == tuple(range(20)) and max(sizes) > 32
        assert eventually(lambda: shared_mib() < 32)
    witness.confirm("spawn")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_dropped_dataset_is_freed_even_if_its_class_refers_to_it(strategy, witness):
    def load():
        class Rows:
            def __len__(self):
                return 64

            def __getitem__(self, index):
                return self(index)

            def __call__(self, index):
                return witness(index)

        Rows.latest = Rows()
        assert values(started(WinTorchDL(Rows.latest, 4, strategy=strategy, num_workers=2))) == ALL
        return weakref.ref(Rows.latest)

    dataset = load()
    witness.confirm(strategy)
    assert eventually(lambda: gc.collect() >= 0 and dataset() is None)
