"""Each fallback's advice, when followed, gives processes. A case builds its loader before and after."""

import functools
import hashlib
import mimetypes
import multiprocessing
import random

import numpy as np
import pytest
import torch
from support import Items, posix_only, started

from winloaders import WinTorchDL, WorkerFallbackWarning, on_worker_start, per_worker, registry, shutdown


class Holder(Items):
    def __init__(self, witness, part, use):
        super().__init__(witness)
        self.part, self.use = part, use

    def __getitem__(self, index):
        return self.make(self.use(self.part, index))


def native_object(followed, folder):
    "dataset.part (blake2b) | part = per_worker(lambda: ...)"
    return per_worker(hashlib.blake2b) if followed else hashlib.blake2b(), lambda core, index: core.digest_size


def inside_a_librarys_object(followed, folder):
    "dataset.part (HMAC, which holds | part = per_worker(lambda: ...)"
    import hmac

    build = functools.partial(hmac.new, b"key", digestmod="sha256")
    return per_worker(build) if followed else build(), lambda signer, index: signer.digest()[0]


def device_tensor(followed, folder):
    "dataset.part (Tensor) is on meta | keep it on the CPU"
    return torch.ones(3, device="cpu" if followed else "meta"), lambda weights, index: len(weights)


def shared_counter(followed, folder):
    "dataset.part (Synchronized | multiprocessing.get_context('spawn').Value(...)"
    return multiprocessing.get_context("spawn" if followed else "fork").Value("i", 3), lambda epoch, index: epoch.value


def running_generator(followed, folder):
    "dataset.part (generator) | from its index alone"
    numbers = (number for number in range(999))
    return (list(numbers), list.__getitem__) if followed else (numbers, lambda source, index: next(source))


def many_generators(followed, folder):
    "300 random generators | share one generator"
    return [random.Random() for _ in range(1 if followed else 300)], lambda held, index: held[0].random()


def writes_in_place(followed, folder):
    "writes to dataset.part | work on copies"

    def scaled(rows, index):
        row = rows[index].copy() if followed else rows[index]
        row /= 255
        return row

    return np.ones((64, 2)), scaled


def writes_to_a_file(followed, folder):
    "dataset.part (memmap) | return the values"

    def store(results, index):
        if not followed:
            results[index] = index
        return index

    return np.memmap(folder / f"{followed}.bin", float, "w+", shape=64), store


def library_set_up(followed, folder):
    "made other items | @on_worker_start"
    (add := functools.partial(mimetypes.add_type, "image/advice", ".advice"))()
    if followed:
        on_worker_start(add)
    return None, lambda _, index: mimetypes.guess_type("a.advice")[0] is None


def unsendable_hook(followed, folder):
    "on_worker_start | build it inside that function"
    core = None if followed else hashlib.blake2b()
    registry.start_hooks.clear()
    on_worker_start(lambda: core or hashlib.blake2b())
    return None, lambda _, index: index


def unsendable_batch(followed, folder):
    "can't be sent back | only CPU tensors and picklable objects"
    return None, lambda _, index: hashlib.md5().hexdigest() if followed else hashlib.md5()


CASES = [
    *(native_object, inside_a_librarys_object, device_tensor, running_generator, many_generators, writes_in_place),
    *(writes_to_a_file, library_set_up, unsendable_hook, unsendable_batch),
    pytest.param(shared_counter, marks=posix_only),
]


@pytest.fixture
def no_hook_lasts():
    yield
    if registry.start_hooks:
        registry.start_hooks.clear()
        shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_advice_works_when_it_is_followed(case, tmp_path, witness, no_hook_lasts):
    def load(followed):
        data = Holder(witness, *case(followed, tmp_path))
        return list(started(WinTorchDL(data, 4, collate_fn=list, strategy="spawn", num_workers=2)))

    with pytest.warns(WorkerFallbackWarning) as caught:
        load(followed=False)
    for text in case.__doc__.split(" | "):
        assert text in "\n".join(str(warning.message) for warning in caught)
    witness.take()
    assert len(load(followed=True)) == 16
    witness.confirm("spawn")


def test_a_sampler_yields_what_it_would_write(witness):
    class Sized(Items):
        size = 0

        def __getitem__(self, index):
            return self.make(index[1] if isinstance(index, tuple) else self.size)

    def batches(data, followed):
        for number in range(16):
            data.size = data.size if followed else number
            yield [(index, number) if followed else index for index in range(4)]

    def load(followed):
        data = Sized(witness)
        dl = WinTorchDL(data, batch_sampler=batches(data, followed), strategy="spawn", num_workers=2)
        assert [batch.tolist() for batch in started(dl)] == [[number] * 4 for number in range(16)]
        return dl.plan

    assert "dataset.size keeps changing" in load(followed=False).reason
    witness.take()
    load(followed=True)
    witness.confirm("spawn")
