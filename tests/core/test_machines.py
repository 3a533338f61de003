"""Busy machines, clusters, coarse clocks, and jobs that are very small or very large."""

import subprocess
import sys
import time
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import Items, eventually, started, values

from winloaders import WinTorchDL
from winloaders.core.epoch import scheduler
from winloaders.core.epoch.pinning import pin_answer
from winloaders.core.job.job import TaskResult
from winloaders.core.system import machine
from winloaders.core.workers import transport
from winloaders.core.workers.pool import Pool, Worker
from winloaders.core.workers.supervisor import Supervisor


@pytest.mark.parametrize(
    "usable, variables, own",
    [
        (8, {"SLURM_NTASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "32"}, 8),  # each task is bound to its cores
        (32, {"SLURM_NTASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "32"}, 8),  # they aren't
        (8, {"SLURM_NTASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "64"}, 8),  # the job has cores to spare
        (16, {"SLURM_NTASKS_PER_NODE": "2", "SLURM_CPUS_ON_NODE": "32", "LOCAL_WORLD_SIZE": "4"}, 4),
        (32, {"LOCAL_WORLD_SIZE": "4"}, 8),
    ],
)
def test_cores_are_divided_among_ranks_once(usable, variables, own, monkeypatch):
    monkeypatch.setattr(machine, "_cores", lambda: usable)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert machine.Machine.here().own_cores == own


def test_a_coarse_clock_doesnt_make_computing_look_like_waiting(monkeypatch):
    monkeypatch.setattr(machine, "CPU_CLOCK_STEP", 1 / 64)
    assert machine.share_waited(wall=0.06, cpu=1 / 64, idle=1) == 0
    assert machine.share_waited(wall=0.3, cpu=1 / 64, idle=1) > 2 / 3


def test_a_workers_batch_is_pinned_on_one_torch_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        pin_answer(lambda batch: torch.get_num_threads(), made := TaskResult(None, collated=True))
        assert (made.value, torch.get_num_threads()) == (1, 2)
    finally:
        torch.set_num_threads(before)


def test_a_starting_worker_that_gets_no_cpu_time_gets_its_priority_back():
    pool, worker = Pool(Worker), Worker()
    with subprocess.Popen([sys.executable, "-S", "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as idle:
        worker.pid, worker.low_priority = idle.pid, True
        pool.owners[0] = SimpleNamespace(worker=worker, since=time.monotonic())
        try:
            pool.feed_starved()
            assert worker.low_priority
            assert eventually(lambda: pool.feed_starved() or not worker.low_priority)
        finally:
            pool.owners.clear()


def test_the_first_worker_that_is_ready_is_used():
    ready, importing = (mock.Mock(importing=lambda busy=busy: busy, since=time.monotonic()) for busy in (False, True))
    session = mock.Mock(size=4, owners=lambda: [ready, importing])
    ready.loaded, importing.loaded = {session: True}, {}
    supervisor = Supervisor(session, mock.Mock(persistent=False), mock.Mock(), print)
    assert not supervisor.importing(urgent=True) and session.pool.feed_starved.called


def test_a_short_epoch_with_its_own_collation_starts_no_workers(monkeypatch):
    monkeypatch.setattr(scheduler, "Check", mock.Mock(side_effect=AssertionError))
    loader = WinTorchDL(Items(abs, 640), 64, collate_fn=torch.tensor)
    assert values(loader) == values(loader) == list(range(640)) and loader.plan.strategy == "serial"


@pytest.mark.slow
def test_huge_batches_come_whole_between_small_ones_and_no_copy_stays(witness):
    sizes = [transport.HUGE, transport.HUGE, transport.REUSED_FROM, transport.REUSED_FROM, transport.HUGE]
    data = Items(lambda index: witness(torch.full((sizes[index],), index, dtype=torch.uint8)), len(sizes))
    loader = started(WinTorchDL(data, 1, strategy="spawn", num_workers=1))
    for _ in range(2):
        found = [(batch.numel(), int(batch.min()), int(batch.max())) for batch in loader]
        assert found == [(size, index, index) for index, size in enumerate(sizes)]
    witness.confirm("spawn")

    table, outbox, inbox = transport.ReplyTable(), transport.Outbox(), transport.Inbox()
    packet, blocks = outbox.pack(data[0], table)
    copies = weakref.ref(blocks[0]), weakref.ref(inbox.unpack(packet, blocks, table).untyped_storage())
    del blocks
    outbox.delivered()
    assert [copy() for copy in copies] == [None, None]
