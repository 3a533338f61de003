"""Inside Lightning, accelerate, Hugging Face, MONAI and torchdata. They are imported by the tests that need them."""

import json
import runpy

import pytest
import torch
from support import PROCESSES, SCRIPTS, WORKERS, Items, run_python, started, values
from torch.utils.data import DataLoader, DistributedSampler

import winloaders
from winloaders import WinDL, WinTorchDL, WorkerError, WorkerFallbackWarning

pytestmark = pytest.mark.frameworks


@pytest.mark.timeout(600)
def test_each_trains_on_spawned_workers_from_an_unguarded_script(tmp_path):
    said = run_python(SCRIPTS / "train_in_frameworks.py", cwd=tmp_path, timeout=580)
    results = [json.loads(line.partition("result:")[2]) for line in said.stdout.splitlines() if "result:" in line]
    assert results == [[name, 12, "spawn", True] for name in ("lightning", "monai", "accelerate", "trainer")]
    assert (tmp_path / "top level").read_text() == "ran\n" and "Worker" not in said.stderr


@pytest.mark.parametrize("in_hook", [False, True])
@pytest.mark.parametrize("converted", [False, True])
def test_lightning_keeps_the_options_when_it_replaces_the_sampler(in_hook, converted, witness):
    from lightning_fabric.utilities.data import _replace_dunder_methods
    from pytorch_lightning.utilities.data import _update_dataloader

    def make(**options):
        data = Items(witness)
        return WinDL.from_dl(DataLoader(data, 4), **options) if converted else WinTorchDL(data, 4, **options)

    loader = make(strategy="threads", fallback=False)
    if in_hook:
        with _replace_dunder_methods(DataLoader, "dataset"):
            loader = make(strategy="threads", fallback=False)
    rebuilt = _update_dataloader(loader, DistributedSampler(loader.dataset, 2, 1, shuffle=False))
    assert values(rebuilt) == list(range(1, 64, 2)) and rebuilt._planner.options == loader._planner.options
    witness.confirm("threads")


@pytest.fixture
def fit(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        monkeypatch.setenv(name, "0")  # so that they are put back
    return runpy.run_path(str(SCRIPTS / "resume_lightning.py"), run_name="__lightning__")["fit"]


def test_a_killed_lightning_run_goes_on_from_its_own_checkpoint(fit, tmp_path):
    assert run_python(SCRIPTS / "resume_lightning.py", cwd=tmp_path, check=False).returncode
    whole = fit(tmp_path, "whole", seed=0, num_workers=0)
    before = list(map(json.loads, (tmp_path / "killed.log").read_text().splitlines()))
    after = fit(tmp_path, "resumed", 1, tmp_path / "killed/step=14.ckpt", strategy=PROCESSES[0], num_workers=2)
    assert len(whole) == 30 and before == whole[:15] and after == whole[14:]


@pytest.mark.parametrize(
    "step, settings",
    [
        (4, {}),
        (10, {}),
        (20, {"by_epoch": True}),
        (6, {"limit": 6}),
        (6, {"limit": 6, "by_epoch": True}),
        (4, {"stream": True}),
        (10, {"stream": True, "by_epoch": True}),
    ],
)
def test_lightning_goes_on_from_any_kind_of_checkpoint(step, settings, fit, tmp_path):
    whole = fit(tmp_path, "whole", seed=0, num_workers=0, **settings)
    after = fit(tmp_path, "resumed", 1, tmp_path / f"whole/step={step}.ckpt", num_workers=0, **settings)
    assert after == whole[step:]


@pytest.fixture
def accelerator():
    from accelerate import Accelerator

    return Accelerator(cpu=True)


def test_a_prepared_loader_starts_no_stock_workers_and_says_how_to_get_ours(accelerator, witness):
    loader = WinTorchDL(Items(witness), 4, strategy="threads", num_workers=2, timeout=60, persistent_workers=True)
    with pytest.warns(WorkerFallbackWarning, match=r"enable\(torch_loaders=True\)") as said:
        prepared, _ = accelerator.prepare(loader), accelerator.prepare(loader)
    assert len(said) == 1 and values(prepared) == list(range(64)) and loader.num_workers == 2
    witness.confirm("serial")
    assert values(converted := WinDL.from_dl(prepared)) == list(range(64)) and converted.plan.strategy == "threads"
    witness.confirm("threads")
    winloaders.enable(torch_loaders=True)
    try:
        assert values(accelerator.skip_first_batches(prepared, 2)) == list(range(8, 64))
    finally:
        winloaders.disable()
    witness.confirm("threads")
    assert values(accelerator.prepare(WinTorchDL(Items(abs), 4, num_workers=0))) == list(range(64))
    with pytest.raises(WorkerError, match="accelerate"):
        accelerator.prepare(WinTorchDL(Items(abs), 4, fallback=False))


@pytest.mark.parametrize("strategy", WORKERS)
def test_monai_inverts_what_workers_made(strategy, witness):
    from monai import transforms
    from monai.data import DataLoader, Dataset, decollate_batch

    steps = [transforms.ResizeWithPadOrCropd("x", 12), transforms.RandRotated("x", 0.1, prob=1), witness]
    data = Dataset([{"x": torch.rand(1, 8, 8)} for _ in range(40)], pipeline := transforms.Compose(steps))
    *_, batch = started(WinDL.from_dl(DataLoader(data, batch_size=2), strategy=strategy, num_workers=2))
    assert pipeline.inverse(decollate_batch(batch)[0])["x"].shape == (1, 8, 8)
    witness.confirm(strategy)


def test_a_hugging_face_stream_is_split_and_resumed():
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"x": range(40)}).to_iterable_dataset(num_shards=4)
        return WinTorchDL(stream.map(lambda row: {"x": -row["x"]}), 4, strategy="spawn", num_workers=2)

    loader, restored = make(), make()
    seen = [next(batches := iter(loader))["x"], next(batches)["x"], next(batches)["x"]]
    restored.load_state_dict(loader.state_dict())
    rest = values(batch["x"] for batch in batches)
    assert sorted(values(seen) + rest) == list(range(-39, 1)) and loader.plan.strategy == "spawn"
    assert values(batch["x"] for batch in restored) == rest


def test_torchdatas_loader_converts(witness):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        return WinDL.from_dl(StatefulDataLoader(Items(witness), 4, shuffle=True), strategy="threads", num_workers=2)

    loader, restored = make(), make()
    first = next(batches := iter(loader))
    restored.load_state_dict(loader.state_dict())
    rest = values(batches)
    assert sorted(first.tolist() + rest) == list(range(64)) and isinstance(loader, StatefulDataLoader)
    assert [values(restored), values(restored)] == [rest, values(loader)]
    witness.confirm("threads")


class Numbers(torch.utils.data.IterableDataset):
    """A stream that splits itself, and has a state."""

    position = 0

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        own = range(64)[worker.id :: worker.num_workers] if worker else range(64)
        while self.position < len(own):
            self.position += 1
            yield own[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("count, stream", [(0, False), (2, False), (2, True)])
def test_torchdatas_own_workers_may_be_spawned_and_keep_stocks_checkpoints(count, stream, witness):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make(method="fork"):
        torch.manual_seed(0)
        data = Numbers() if stream else Items(witness)
        options = {"num_workers": count, "multiprocessing_context": method if count else None}
        return StatefulDataLoader(
            data, 4, shuffle=not stream, collate_fn=lambda items: torch.tensor(witness(items)), **options
        )

    def save_and_finish(loader):
        batches = iter(loader)
        return values(next(batches) for _ in range(7)), loader.state_dict(), values(batches)

    def resume(state):
        loader = make()
        loader.load_state_dict(state)
        return values(loader)

    first, stock_state, rest = save_and_finish(make())
    witness.take()
    winloaders.enable(torch_loaders=True)
    try:
        our_first, our_state, our_rest = save_and_finish(make("spawn"))
        assert (our_first, our_rest) == (first, rest)
        witness.confirm("spawn" if count else "serial")
        assert resume(stock_state) == resume(our_state) == rest
    finally:
        winloaders.disable()
    assert resume(our_state) == rest
