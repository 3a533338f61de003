"""Store files and batches in each folder, or check those there. Usage: stored_files.py write|read PHOTOS FOLDERS"""

import hashlib
import importlib
import inspect
import io
import itertools
import os
import pickle
import sys
from contextlib import redirect_stdout, suppress

import cloudpickle
from fastai.vision.all import *

import winloaders
from winloaders import *

FILES = sorted(get_image_files(sys.argv[2]))[::5]


def signatures(name, part):
    """The arguments of `part`, and of the public methods that we define for it."""
    members = {name: part}
    for cls in getattr(part, "__mro__", ()):
        if cls.__module__.startswith("winloaders"):
            members |= {f"{name}.{member}": getattr(part, member) for member in vars(cls) if member[0] != "_"}
    for key, member in members.items():
        if callable(member) and not (isinstance(member, type) and issubclass(member, Exception)):
            yield (
                key,
                [
                    (p.name, p.kind, repr(p.default).split(" at 0x")[0])
                    for p in inspect.signature(member).parameters.values()
                ],
            )
        else:
            yield key, []


def random_batches(strategy):
    own = np.random.default_rng(0)

    def add_noise(image: TensorImage):
        draws = random.random() + np.random.rand() + torch.rand(()).item() + own.random()
        return image + int(50 * draws)

    set_seed(5)
    transforms = [RandomResizedCrop(24), FlipItem(), Transform(add_noise, order=9)]
    options = {"strategy": strategy, "num_workers": 2}
    dls = WinImageDataLoaders.from_path_func(
        ".", FILES, parent_label, bs=4, item_tfms=transforms, device="cpu", **options
    )
    plain = WinTorchDL(Noise(), 4, shuffle=True, **options)
    dls.start_workers()
    batches = [
        part.as_subclass(Tensor)
        for _ in range(2)
        for loader in (dls.train, plain)
        for batch in loader
        for part in batch
    ]
    assert dls.train.plan.strategy == plain.plan.strategy == strategy
    return batches


class Noise:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index, random.random()


class NoiseStream(torch.utils.data.IterableDataset):
    done = 0

    def __iter__(self):
        while self.done < 40:
            self.done += 1
            yield self.done, random.random()
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def resumable_loaders():
    """torch's and fastai's loaders with random items, in a random order or from a stream."""
    options = {"strategy": "threads", "num_workers": 2}
    return {
        "torch": WinTorchDL(Noise(), 4, shuffle=True, **options),
        "fastai": WinDL(Noise(), 4, True, **options),
        "torch stream": WinTorchDL(NoiseStream(), 4),
        "fastai stream": WinDL(NoiseStream(), 4, indexed=False),
    }


def two_epochs(first, loader):
    return [[part.tolist() for part in batch] for epoch in (first, loader) for batch in epoch]


def write_states():
    set_seed(1)
    for name, loader in resumable_loaders().items():
        list(loader)
        list(itertools.islice(batches := iter(loader), 3))
        torch.save({"state": loader.state_dict(), "rest": two_epochs(batches, loader)}, f"{name}.state")


def read_states():
    set_seed(2)
    for name, loader in resumable_loaders().items():
        saved = torch.load(f"{name}.state", weights_only=True)
        loader.load_state_dict(saved["state"])
        rest, parts = two_epochs(loader, loader), 2 if "stream" in name else 1  # items' own draws may differ by release
        assert [batch[:parts] for batch in rest] == [batch[:parts] for batch in saved["rest"]], name
        assert len(rest) == 7 + 10, name
    print("same states")


class BufferedStream(NoiseStream):
    """Its state is too large to be copied for each batch."""

    def state_dict(self):
        return {"done": self.done, "buffer": bytes(300_000)}


def write_state_with_steps():
    set_seed(1)
    loader = WinTorchDL(BufferedStream(), 4)
    list(itertools.islice(batches := iter(loader), 3))
    state = loader.state_dict()
    assert state["version"] == 2
    torch.save({"state": state, "rest": two_epochs(batches, loader)}, "steps.state")


def read_state_with_steps():
    set_seed(2)
    saved, loader = torch.load("steps.state", weights_only=True), WinTorchDL(BufferedStream(), 4)
    loader.load_state_dict(saved["state"])
    assert two_epochs(loader, loader) == saved["rest"] and len(saved["rest"]) == 7 + 10
    print("same state of version 2")


def three_fits(folder, stop=None):
    """The weights after each fit, and the batches that were trained on, as (the fit's epochs, the batch's number)."""
    trained, stages = [], []

    class Count(Callback):
        def after_step(self):
            if not hasattr(self.learn, "lr_finder"):
                trained.append((self.n_epoch, self.train_iter))
            if trained[-1:] == [stop]:
                raise KeyboardInterrupt

    set_seed(0)
    points = [(row, row.sum(0, keepdim=True)) for row in torch.randn(32, 4)]
    dls = DataLoaders.from_dsets(points, points, bs=8, num_workers=0)
    model = nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
    learn = Learner(dls, model, MSELossFlat(), path=folder, cbs=[Count(), ResumeCallback(every_batches=2)])
    with redirect_stdout(io.StringIO()), suppress(KeyboardInterrupt):
        learn.lr_find(num_it=20, stop_div=False, show_plot=False, suggest_funcs=None)
        for epochs in 1, 2, 3:
            learn.fit_one_cycle(epochs, 0.1)
            stages.append(model[1].weight.tolist())
    return stages, trained


def write_checkpoint():
    three_fits("broken", stop=(3, 7))
    torch.save(three_fits("whole")[0], "stages.pt")


def read_checkpoint():
    stages, trained = three_fits("broken")
    assert stages == torch.load("stages.pt")
    assert [batch for epochs, batch in trained if epochs == 3] == list(range(6, 12))
    print("same fits")


def write_export_under_enable():
    class Reversed(TfmdDL):
        def __iter__(self):
            yield from reversed(list(super().__iter__()))

    winloaders.enable()
    Path("enabled.pkl").write_bytes(cloudpickle.dumps(Reversed(range(4), bs=2, num_workers=0)))
    winloaders.disable()


def write():
    names = [*winloaders.__all__, "enable", "disable", "shutdown", "doctor"]
    homes = {name: getattr(winloaders, name).__module__ for name in names}
    homes |= dict.fromkeys(["dump", "dumps", "load", "loads", "Pickler", "Unpickler"], "winloaders.portable")
    if hasattr(winloaders.errors, "WorkerWarning"):
        homes["WorkerWarning"] = "winloaders.errors"
    if hasattr(WinTorchDL, "state_dict"):
        write_states()
    if hasattr(winloaders, "ResumeCallback"):
        write_state_with_steps()
        write_checkpoint()
        write_export_under_enable()
    parts = {name: getattr(importlib.import_module(home), name) for name, home in homes.items()}
    public = {name: (homes[name], dict(signatures(name, part))) for name, part in parts.items()}

    hasher = per_worker(lambda: hashlib.blake2b(digest_size=7))
    columns = [[lambda n: tensor([n * float(hasher.digest_size)])], [lambda n: tensor([1.0])]]
    dls = WinDataLoaders.from_dls(Datasets(range(8), columns, splits=[range(4), range(4, 8)]).dataloaders(bs=2))
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    Learner(dls, model, loss_func=MSELossFlat(), cbs=AutoWorkersCallback()).export("export.pkl")

    @register
    class Scale:
        def __init__(self, factor):
            self.factors = [factor]

        def __call__(self, x):
            return x * self.factors[0]

    class Tens(WinDL):
        def create_item(self, index):
            return 10 * super().create_item(index)

    tens = Tens(range(40), bs=4, strategy="threads", num_workers=3, fallback=False, timeout=70)
    Path("lambda.pkl").write_bytes(pickle.dumps(register(lambda x: x + 3)))
    Path("instance.pkl").write_bytes(pickle.dumps(Scale(4)))
    Path("subclass.pkl").write_bytes(cloudpickle.dumps(tens))
    Path("public.pkl").write_bytes(pickle.dumps(public))


def read():
    def stored(name):
        return pickle.loads(Path(f"{name}.pkl").read_bytes())

    for name, (home, before) in stored("public").items():
        now = dict(signatures(name, getattr(importlib.import_module(home), name)))
        # A later release may add options, and give defaults where there were none.
        for key, parameters in before.items():
            required = {p[:2]: p for p in parameters if "_empty" in p[2]}
            present = [required.get(p[:2], p) for p in now[key]]
            added = [p for p in present if p not in parameters and p[1].name == "KEYWORD_ONLY" and "_empty" not in p[2]]
            assert [p for p in present if p not in added] == parameters, key
    print("same names")

    learn = load_learner("export.pkl")
    with learn.no_bar():
        assert learn.get_preds(dl=learn.dls.test_dl([2, 3], num_workers=0))[0].tolist() == [[14], [21]]
    assert stored("lambda")(1) == 4 and stored("instance")(5) == 20
    tens = stored("subclass")
    assert isinstance(tens, WinDL) and torch.cat(list(tens)).tolist() == list(range(0, 400, 10))
    assert (type(tens).__name__, tens.plan.strategy, tens.plan.num_workers, tens.timeout) == ("Tens", "threads", 3, 70)
    print("same files")

    expected = random_batches("serial")
    for strategy in ("threads", "spawn"):
        assert all(torch.equal(*pair) for pair in zip(random_batches(strategy), expected, strict=True)), strategy
    print("same batches")
    if Path("torch.state").exists():
        read_states()
    if Path("steps.state").exists():
        read_state_with_steps()
        read_checkpoint()
        assert torch.cat(list(stored("enabled"))).tolist() == [2, 3, 0, 1]
        print("same export under enable")


print(Path(winloaders.__file__).parents[1])
for folder in sys.argv[3:]:
    os.chdir(folder)
    {"write": write, "read": read}[sys.argv[1]]()
