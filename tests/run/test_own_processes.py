"""The processes that a program starts itself: what works with fork works with spawn."""

import concurrent.futures
import hashlib
import multiprocessing
import multiprocessing.reduction
import multiprocessing.spawn
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support import SCRIPTS, alive, eventually, linux_only, posix_only, run_python

import winloaders
from winloaders.run.script import read_script

RUN = "-m", "winloaders", "run"
SPAWN = multiprocessing.get_context("spawn")
AS_WITH_FORK = """the top level
[100, 101, 102, 103] 8
(True, 9, Square(side=2, notes=[]), <Colour.RED: 1>, Point(x=1), ['Square']) True True 0
refused {'side': 4, 'notes': []}
('SIZE = 8', 50, 832040, 'scratch', 'own_processes.py', 'FIRST_COMPLETED')
True
log: it is md5
81 2
log: it is md5
559 2
other draws True
({'rows': [1, 7]}, 144) [1]
"""


def run(tmp_path, source, *command, **keywords):
    (tmp_path / "train.py").write_text(source)
    return run_python(*(command or (*RUN, "train.py")), cwd=tmp_path, **keywords)


@pytest.mark.program
@pytest.mark.parametrize(
    "start, method",
    [
        pytest.param((), "fork", marks=linux_only),
        pytest.param(RUN, "spawn", marks=pytest.mark.core),
        pytest.param(RUN, "forkserver", marks=linux_only),
        pytest.param(RUN, "fork", marks=linux_only),
    ],
)
def test_a_script_without_a_guard_prints_what_it_does_with_fork(start, method, tmp_path):
    result = run_python(*start, SCRIPTS / "own_processes.py", method, cwd=tmp_path)
    assert result.stdout == AS_WITH_FORK and "Traceback" not in result.stderr


GUARDED = """
import argparse, hashlib, multiprocessing, sys
print("top level", __name__, flush=True)
hasher = hashlib.md5()
SCALE = OFFSET = 1
def set_up():
    global OFFSET
    OFFSET = 50
def own(x):
    return x * SCALE + OFFSET, hasher.name, "torch" in sys.modules, "numpy" in sys.modules
def from_the_guard():
    answers.put(args.size)
if __name__ == "__main__":
    SCALE = 3
    args, answers = argparse.Namespace(size=8), multiprocessing.get_context("spawn").SimpleQueue()
    with multiprocessing.get_context("spawn").Pool(1, set_up) as pool:
        print(pool.map(own, [2]), flush=True)
        if "more" in sys.argv:
            class Box:
                def __init__(self, value): self.value = value
            print(pool.apply(lambda: Box((SCALE, OFFSET, hasher.name))).value)
            print(pool.apply(from_the_guard) or answers.get())
"""


@pytest.mark.core
@pytest.mark.program
def test_a_guarded_script_is_left_as_it_is_and_may_use_lambdas_too(tmp_path):
    stock = run(tmp_path, GUARDED, "train.py").stdout
    assert stock.count("top level") == 2 and "(52, 'md5', False, False)" in stock
    assert run(tmp_path, GUARDED, *RUN, "train.py", "more").stdout == stock + "(3, 50, 'md5')\n8\n"


STARTS_AT_IMPORT = """
import multiprocessing
print("imported", flush=True)
def set_up():
    global OFFSET
    OFFSET = 5
def shift(x): return x + OFFSET
with multiprocessing.get_context("spawn").Pool(1, set_up) as pool:
    print(pool.map(shift, [1]))
"""
GUARDED_BY_A_LIBRARY = """
import hashlib, multiprocessing
from fastcore.script import call_parse
print(__name__, flush=True)
hasher = hashlib.md5()
def name(): return hasher.name
@call_parse
def main():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(name))
"""
CANT_BE_BUILT = """
import multiprocessing
class Base:
    def __init_subclass__(cls, size): ...
class Sized(Base, size=3): ...
class Picky(Exception):
    def __init__(self, what, why): super().__init__(what)
def fail(): raise Picky(1, 2)
with multiprocessing.get_context("spawn").Pool(1) as pool:
    for task in Sized, fail, int:
        try:
            print(pool.apply_async(task).get(100))
        except TypeError as error:
            print(str(error).split()[-1])
"""
CHANGES_ITS_CODE = """
import multiprocessing
def helper(): return 1
def task(_): return helper() * later
with multiprocessing.get_context("spawn").Pool(2) as pool:
    for later in 1, 2:  # which a forked worker wouldn't have at all
        print(set(pool.map(task, range(8), 1)))
    def helper(): return 5
    print(set(pool.map(task, range(8), 1)))
"""


@pytest.mark.program
@pytest.mark.parametrize(
    "source, command, printed",
    [
        (STARTS_AT_IMPORT, ["-m", "train"], "imported\n[6]\n"),
        (STARTS_AT_IMPORT, ["imports.py"], "imported\n[6]\n"),
        (CHANGES_ITS_CODE, ["train.py"], "{1}\n{2}\n{10}\n"),
        (CANT_BE_BUILT, ["train.py"], "'size'\n'why'\n0\n"),
        (GUARDED_BY_A_LIBRARY, ["train.py"], "__main__\n__mp_main__\nmd5\n"),
    ],
    ids=["as a module", "while it is imported", "code and variables that come later", "no hang", "call_parse"],
)
def test_other_shapes_of_program(source, command, printed, tmp_path):
    (tmp_path / "imports.py").write_text("import train")
    assert run(tmp_path, source, *RUN, *command).stdout == printed


TENSORS = """
import torch, torch.multiprocessing as mp
model = torch.nn.Linear(1, 1, bias=False)
model.weight.data.fill_(1)
optimizer = torch.optim.SGD(model.parameters(), 1)
shared = torch.zeros(1).share_memory_()
def train():
    model(torch.ones(1)).backward()
    optimizer.step()
    shared.add_(5 + model.weight.item())
child = mp.get_context("spawn").Process(target=train)
child.start(), child.join()
print(model.weight.item(), model.weight.is_shared(), shared.item())
"""


@pytest.mark.program
def test_a_global_tensor_is_copied_unless_the_program_has_shared_it(tmp_path):
    assert run(tmp_path, TENSORS).stdout == "1.0 False 5.0\n"


RANKS = """
import os, pathlib, time, torch, torch.distributed as dist
print("the top level", flush=True)
store = pathlib.Path("store").absolute().as_uri()
def collate(items):
    time.sleep(0.01)
    pathlib.Path(f"maker {os.getpid()}").touch()
    return sum(items)
def train(rank):
    pathlib.Path(f"rank {os.getpid()}").touch()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    sampler = torch.utils.data.DistributedSampler(range(64))
    loader = torch.utils.data.DataLoader(range(64), 2, sampler=sampler, num_workers=1, collate_fn=lambda i: collate(i))
    loader.start_workers()
    total = torch.tensor(sum(loader))
    dist.all_reduce(total)
    os.write(1, f"{total} {loader.plan.strategy}\\n".encode())
    dist.destroy_process_group()
torch.multiprocessing.spawn(train, nprocs=2)
"""


@linux_only
@pytest.mark.program
def test_ranks_from_torchs_spawn_get_our_workers_and_report(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "WINLOADERS_STRATEGY": "spawn"}
    result = run(tmp_path, RANKS, env=environment)
    assert result.stdout == "the top level\n" + "2016 spawn\n" * 2
    makers, ranks = ({int(file.name.split()[1]) for file in tmp_path.glob(f"{kind} *")} for kind in ("maker", "rank"))
    assert len(makers - ranks) == 2 and eventually(lambda: not any(map(alive, makers)))
    assert all(f"winloaders, rank {rank}:" in result.stderr for rank in range(2))
    assert result.stderr.count("Workers made") == 2


MAP = """
import datasets, multiprocess
multiprocess.set_start_method("spawn")
print("the top level", flush=True)
OFFSET = 10
def shift(x): return x + OFFSET
data = datasets.Dataset.from_dict({"x": list(range(8))})
print(list(data.map(lambda row: {"y": shift(row["x"])}, num_proc=2)["y"]))
"""


@linux_only
@pytest.mark.frameworks
def test_hugging_faces_map(tmp_path):
    pytest.importorskip("datasets")
    assert run(tmp_path, MAP).stdout == f"the top level\n{list(range(10, 18))}\n"


BUSY = """
import multiprocessing, os, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
def wait(_):
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(2)
with multiprocessing.get_context("spawn").Pool(2) as pool:
    pool.map(wait, range(2), 1)
"""


@posix_only
@pytest.mark.program
@pytest.mark.parametrize("ending", ["Ctrl-C", "kill"])
def test_a_pool_ends_with_the_program(ending, tmp_path):
    (tmp_path / "train.py").write_text(BUSY)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with psutil.Popen([sys.executable, *RUN, "train.py"], cwd=tmp_path, start_new_session=True, **pipes) as program:
        workers = {int(program.stdout.readline()) for _ in range(2)}
        family = {child.pid for child in program.children(recursive=True)}
        if ending == "kill":
            program.kill()
        else:
            os.killpg(program.pid, signal.SIGINT)  # the program's own group, as a terminal would
        program.wait(60)
    assert workers <= family and eventually(lambda: not any(map(alive, family)), 30)


@pytest.fixture
def enabled():
    winloaders.enable(torch_loaders=True)
    yield
    winloaders.disable()


def test_disable_puts_multiprocessing_back():
    def state():
        return dict(vars(multiprocessing.spawn)), dict(vars(multiprocessing.reduction.ForkingPickler))

    before = state()
    winloaders.enable(torch_loaders=True)
    assert state() != before
    winloaders.disable()
    assert state() == before


class Texts:
    def __init__(self):
        self.parts = {"hasher": hashlib.md5()}


@pytest.mark.slow
def test_what_cant_be_sent_is_named_with_its_path(enabled):
    texts = Texts()
    with pytest.raises(TypeError, match=r"(?s)cannot pickle.*Texts\.parts\['hasher'\] \(HASH\) can't be sent"):
        SPAWN.Process(target=print, args=(texts,)).start()
    with concurrent.futures.ProcessPoolExecutor(1, SPAWN) as executor:
        error = executor.submit(lambda: texts).exception(120)
    assert "<variable texts of <lambda>>.parts['hasher'] (HASH)" in str(error)


@pytest.mark.parametrize(
    "source, lines, runs_again",
    [
        ("if __name__ == '__main__':\n    go()", [2], True),
        ("if '__main__' == __name__ and True:\n    go()", [2], True),
        ("if __name__ != '__main__':\n    wait()\nelse:\n    go()", [4], True),
        ("def main():\n    if __name__ == '__main__':\n        go()\nmain()", [3, 4], True),
        ("if multiprocessing.parent_process() is None:\n    go()", [2], True),
        ("if __name__ == '__main__':\n    Thread(target=go).start()", [], True),
        ("go()\nif __name__ == '__main__':\n    report()", [1], False),
        ("log = getLogger(__name__)\nif log:\n    go()", [3], False),
        ("if type(model).__name__ == 'Net':\n    go()", [2], False),
        ("Thread(target=go).start()", [], False),
    ],
)
def test_a_script_runs_again_only_from_inside_its_guard(source, lines, runs_again):
    assert read_script(source, lines).runs_again == runs_again
