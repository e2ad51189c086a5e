"""The caches' sizes come from the machine, and change no bit of a result."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch_cpu import _machine, _native
from support.tensors import normal, tensor

KIB, MIB = 1 << 10, 1 << 20

OPS = {
    "rms_norm": nd.rms_norm,
    "masked_softmax": lambda x: nd.masked_softmax(x, x[:, :1] > -1),
    "masked_mean": lambda x: nd.masked_mean(x, x[:1, :1] > 0),
    "group_norm": lambda x: nd.group_norm(x, 4),
    "batch_norm": lambda x: nd.batch_norm(x, paddle.zeros([48]), paddle.ones([48]), training=True),
    "attention": lambda x: nd.attention(*[x.reshape([1, -1, 8, 64])[:, :400]] * 3, causal=True),
}


@pytest.mark.parametrize("op", OPS)
def test_the_sizes_change_no_bit(isa, op):
    nd.configure(verify="off", num_threads=4)  # With fewer, a Skylake server keeps its stores in the cache.
    x = tensor(normal(16, 48, 20, 64), trainable=True)
    runs = []
    for sizes in ((16 * KIB, 64 * KIB), (64 * MIB, 1024 * MIB)):
        _native.set_cache_sizes(*sizes)
        y = OPS[op](x)
        runs.append([it.numpy() for it in (y, *paddle.grad(y, x, y.detach()))])
    assert all(np.array_equal(small, large) for small, large in zip(*runs, strict=True))
    assert {backend for _, backend in nd.stats().calls} == {"cpu"}


@pytest.mark.parametrize(
    ("size", "cpus", "expected"),
    [
        ("32768K", "00ff", {3: 32 * MIB}),
        ("307200K", "3", {3: 32 * MIB}),
        ("307200K", "ffffffff,ffffffff", {3: 300 * MIB}),
        ("0K", "3", {}),
        ("", "", {}),
    ],
)
def test_a_shared_cache_counts_only_as_far_as_its_processors_are_ours(tmp_path, size, cpus, expected):
    caches = [("1", "Instruction", "32K", "1"), ("2", "Unified", "512K", "1"), ("3", "Unified", size, cpus)]
    for index, fields in enumerate(caches):
        (tmp_path / f"index{index}").mkdir()
        for name, text in zip(("level", "type", "size", "shared_cpu_map"), fields, strict=True):
            (tmp_path / f"index{index}" / name).write_text(text + "\n")
    assert _machine.cache_sizes(tmp_path) == {2: 512 * KIB, **expected}


def test_importing_the_backend_hands_the_sizes_to_the_kernels(run_python):
    source = """
import importlib
from normdispatch_cpu import _machine, _native, _settings
_machine.cache_sizes = lambda: {2: 4096, 3: 8192}
importlib.reload(_settings)
print(_native.cache_sizes())
"""
    assert run_python(source) == "(4096, 8192)"
