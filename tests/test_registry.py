"""`register`, `per_worker` and `on_worker_start`."""

import copy
import hashlib
import inspect
import io
import os
import pickle
import threading

import cloudpickle
import pytest
import torch
from fastai.data.block import DataBlock
from fastai.torch_core import TensorBase
from fasttransform import Transform
from support import PROCESSES, WORKERS, Items, run_python, started, values
from torch.utils.data import DataLoader

from winloaders import WinDL, WorkerFallbackWarning, on_worker_start, per_worker, register, registry

pytestmark = pytest.mark.fastai


def registered_things():
    def adder(amount):
        return register(lambda x: x + amount)

    @register
    def factorial(n):
        return 1 if n < 2 else n * factorial(n - 1)

    @register
    class Scale:
        def __init__(self, by):
            self.by = by

        def __call__(self, x):
            return x * self.by

    return [register(lambda x: -x), register(lambda x: x), adder(1), adder(2), factorial, Scale(10), Scale(20)]


@pytest.mark.slow
@pytest.mark.core
def test_standard_pickle_carries_them_to_a_fresh_interpreter(tmp_path):
    (tmp_path / "things").write_bytes(pickle.dumps(registered_things()))
    code = "import pickle; fs = pickle.loads(pickle.dumps(pickle.load(open('things', 'rb'))))\n"
    code += "print([f(4) for f in fs], type(fs[-1]) is type(fs[-2]))"
    assert run_python("-c", code, cwd=tmp_path).stdout.strip() == "[-4, 4, 5, 6, 24, 40, 80] True"


@pytest.mark.slow
def test_they_work_in_a_stock_torch_loader_under_spawn():
    things = registered_things()
    data = Items(register(lambda index: (things[5](things[2](index)), os.getpid())), 8)
    [(numbers, processes)] = DataLoader(data, 8, num_workers=1, multiprocessing_context="spawn")
    assert numbers.tolist() == list(range(10, 90, 10)) and os.getpid() not in processes


def test_in_this_process_they_stay_themselves():
    *functions, scale, _ = registered_things()
    methods = dict(vars(type(scale)))
    assert pickle.loads(pickle.dumps(functions)) == copy.deepcopy(functions) == functions
    for twin in pickle.loads(pickle.dumps(scale)), copy.copy(scale), copy.deepcopy(scale):
        assert type(twin) is type(scale) and twin(2) == 20
    assert vars(type(scale))["__call__"] is methods["__call__"]


def test_cloudpickle_writes_them_without_this_package():
    class Refusing(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("winloaders")
            return super().find_class(module, name)

    things = Refusing(io.BytesIO(cloudpickle.dumps(registered_things()))).load()
    assert [thing(4) for thing in things] == [-4, 4, 5, 6, 24, 40, 80]


def test_a_registered_function_keeps_what_fastai_dispatches_on():
    @register
    def negate(x: TensorBase, by: int = -1):
        "Turn it round."
        return x * by

    assert (negate.__name__, negate.__doc__) == ("negate", "Turn it round.")
    assert list(inspect.signature(negate).parameters) == ["x", "by"] and negate.__annotations__["x"] is TensorBase
    assert Transform(negate)((TensorBase(1), torch.tensor(1))) == (-1, 1)
    assert len(DataBlock(item_tfms=[negate, register(lambda x: x)]).item_tfms) == 3  # with ToTensor


@pytest.mark.slow
@pytest.mark.parametrize("strategy", WORKERS)
def test_registered_code_loads_on_every_strategy(strategy, witness):
    _, _, add, _, _, scale, _ = registered_things()
    dl = started(WinDL(range(40), bs=4, after_item=[add, scale, witness], strategy=strategy, num_workers=2))
    assert values(dl) == list(range(10, 410, 10))
    witness.confirm(strategy)


def test_a_reducer_rebuilds_what_cant_be_pickled(witness):
    class Keyed:
        def __init__(self, key):
            self.key, self.core = key, hashlib.blake2b(key=key)

    register(Keyed, reduce=lambda keyed: (Keyed, (keyed.key,)))
    keyed = Keyed(b"k")
    dl = started(WinDL(Items(lambda _: witness(keyed.core.digest()[0])), bs=4, strategy="spawn", num_workers=2))
    assert values(dl) == [keyed.core.digest()[0]] * 64
    witness.confirm("spawn")


@pytest.mark.core
@pytest.mark.parametrize("strategy", WORKERS)
def test_per_worker_builds_once_in_each_worker(strategy, tmp_path, witness):
    def build():
        with open(tmp_path / f"built-{os.getpid()}-{threading.get_ident()}", "a") as log:
            log.write("x")
        torch.rand(1)
        return {"core": hashlib.md5(), "owner": (os.getpid(), threading.get_ident())}

    table = per_worker(build)

    def make(index):
        assert table["owner"] == (os.getpid(), threading.get_ident())
        return witness(index + table["core"].digest_size + torch.rand(1).item())

    dl = started(WinDL(Items(make), bs=4, strategy=strategy, num_workers=2))
    for _ in range(2 if strategy == "spawn" else 1):
        assert [int(value) for value in values(dl)] == list(range(16, 80))
    witness.confirm(strategy)
    assert {file.read_text() for file in tmp_path.glob("built-*")} == {"x"}


def test_per_worker_can_be_the_transform_itself():
    dl = WinDL(range(8), bs=4, after_item=per_worker(lambda: lambda x: x + 1), strategy="serial")
    assert values(dl) == list(range(1, 9))


@pytest.fixture
def no_hooks_after():
    yield
    registry.start_hooks.clear()


@pytest.mark.parametrize("strategy", PROCESSES)
def test_on_worker_start_reaches_running_workers_once(strategy, tmp_path, no_hooks_after):
    dl = started(WinDL(Items(abs), bs=4, strategy=strategy, num_workers=2))

    @on_worker_start
    def note():
        with open(tmp_path / str(os.getpid()), "a") as log:
            log.write("x")

    assert not list(tmp_path.iterdir())
    started(dl)
    assert len(list(tmp_path.iterdir())) == 2
    list(dl)
    assert {file.read_text() for file in tmp_path.iterdir()} == {"x"}


def test_a_hook_that_raises_ends_on_threads(no_hooks_after):
    on_worker_start(lambda: 1 / 0)
    with pytest.warns(WorkerFallbackWarning, match="ZeroDivisionError"):
        dl = started(WinDL(Items(abs), bs=4, strategy="spawn", num_workers=2))
    assert values(dl) == list(range(64)) and dl.plan.strategy == "threads"


@pytest.mark.parametrize(
    "call",
    [lambda: register(3), lambda: register(len, reduce=len), lambda: per_worker({}), lambda: on_worker_start(None)],
)
def test_misuse_gets_a_clear_error(call):
    with pytest.raises(TypeError, match="function"):
        call()
