"""What a student sees when something is wrong: prompts, tracebacks, and the workers' state."""

import subprocess
import sys
import threading
import traceback

import pytest
from fastai.vision import all as vision
from photo_fits import photo_loaders, small_model
from support import PROCESSES, STRATEGIES, WORKERS, Items, alive, eventually, started, values

from winloaders import WinTorchDL, shutdown
from winloaders.core.workers.threads.executor import ThreadWorker

pytestmark = pytest.mark.fastai

STOPS = """
import os, sys
from winloaders import WinTorchDL
class Numbers:
    def __len__(self): return 64
    def __getitem__(self, index):
        if index in (1, 41):
            breakpoint()
        open(f"{strategy} {os.getpid()}", "w").close()
        return index
for strategy in sys.argv[1:]:
    loader = WinTorchDL(Numbers(), 4, strategy=strategy, num_workers=2)
    loader.start_workers()
    print("sum", sum(int(batch.sum()) for batch in loader), loader.plan.strategy, os.getpid())
"""


@pytest.mark.program
@pytest.mark.core
def test_a_breakpoint_gives_one_prompt_in_the_users_frame(tmp_path):
    (tmp_path / "stops.py").write_text(STOPS)
    typed = "p ('at', index, os.getpid())\nc\n" * 2 * len(WORKERS)
    command = [sys.executable, "stops.py", *WORKERS]
    result = subprocess.run(command, input=typed, cwd=tmp_path, capture_output=True, text=True, timeout=250)
    main = result.stdout.split()[-1]
    assert result.stderr == "" and result.stdout.count("__getitem__()") == 2 * len(WORKERS)
    assert [result.stdout.count(f"('at', {index}, {main})") for index in (1, 41)] == [len(WORKERS)] * 2
    assert all(f"sum 2016 {strategy}" in result.stdout for strategy in WORKERS)
    assert len(list(tmp_path.glob("spawn *"))) > 1


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_traceback_is_no_longer_than_stocks_and_ends_in_the_transform(strategy, files):
    bad = vision.PILImage.create(files[30]).getpixel((0, 0))

    class Buggy(vision.Transform):
        order = -1

        def encodes(self, image: vision.PILImage):
            mine = image.getpixel((0, 0))
            return image if mine != bad else mine[3]

    def error_of(**options):
        learn = vision.Learner(photo_loaders(files, [Buggy()], **options), small_model())
        with pytest.raises(IndexError) as raised:
            learn.fit(3)
        return raised.value

    ours, stock = error_of(strategy=strategy), error_of()
    *_, (frame, _) = frames = list(traceback.walk_tb(ours.__traceback__))
    assert frame.f_locals["mine"] == bad and sum("winloaders" in frame.f_globals["__name__"] for frame, _ in frames) < 2
    assert len("".join(traceback.format_exception(ours)).splitlines()) <= len(
        "".join(traceback.format_exception(stock)).splitlines()
    )


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.restarts
def test_the_explanation_has_the_workers_state_and_they_leave_when_told(witness):
    shutdown()
    loader = WinTorchDL(Items(witness), 4, strategy="spawn", num_workers=1, idle_minutes=0.02)
    assert "1 spawned worker (stopped)" in loader.explain_workers()
    batches = iter(loader)
    values(next(batches) for _ in range(6))
    assert "(starting, " in loader.explain_workers()
    del batches
    assert values(started(loader)) == list(range(64))
    assert int(loader.explain_workers().partition("(running, ")[2].split()[0]) > 50
    assert "running" in loader.explain_workers()._repr_html_()
    [worker] = witness.confirm("spawn")
    assert eventually(lambda: not alive(worker)) and eventually(lambda: "(stopped)" in loader.explain_workers())
    assert values(started(loader)) == list(range(64)) and witness.confirm("spawn")


def test_workers_count_as_running_once_the_first_makes_batches(monkeypatch):
    may_start, start = threading.Event(), ThreadWorker.start

    def second_is_late(worker):
        if threading.current_thread().name == "winloaders-1":
            may_start.wait(60)
        start(worker)

    monkeypatch.setattr(ThreadWorker, "start", second_is_late)
    batches = iter(loader := WinTorchDL(Items(abs), 4, strategy="threads", num_workers=2))
    first, explanation = values(next(batches) for _ in range(8)), loader.explain_workers()
    may_start.set()
    assert first + values(batches) == list(range(64)) and "2 threads (running, " in explanation


@pytest.mark.parametrize("strategy", ["threads", PROCESSES[0]])
def test_workers_that_last_one_epoch_run_during_it(strategy):
    batches = iter(loader := started(WinTorchDL(Items(abs), 4, strategy=strategy, num_workers=2)))
    assert values(next(batches) for _ in range(8)) and "(running, " in loader.explain_workers()
    assert values(batches) and ("(stopped)" in loader.explain_workers() or strategy == "spawn")
