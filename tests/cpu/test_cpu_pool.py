import gc
import sys
import time
from pathlib import Path

import numpy as np
import paddle
import pytest

import normdispatch as nd
import normdispatch_cpu as cpu
from normdispatch.dtypes import FLOATS, dtype_name
from normdispatch_cpu import _machine, _native
from support.tensors import tensor, values

PROGRAMS = Path(__file__).with_name("programs")

MIB = 1 << 20


@pytest.fixture(autouse=True)
def emptied_pool():
    gc.collect()
    cpu.configure(pool_mb=64)
    cpu.empty_pool()


def normalised(sign=1.0, mib=1):
    return nd.rms_norm(paddle.full([256 * mib, 1024], sign), epsilon=0.0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_large_output_is_an_ordinary_tensor_on_pooled_memory(dtype):
    before = cpu.pool_usage().used_bytes
    y = nd.rms_norm(tensor(np.ones((2, 256, 1024)), dtype), epsilon=0.0)
    assert cpu.pool_usage().used_bytes - before == y.numpy().nbytes
    assert (list(y.shape), list(y.strides), dtype_name(y.dtype)) == ([2, 256, 1024], [256 * 1024, 1024, 1], dtype)
    assert y.place.is_cpu_place()
    assert y.stop_gradient
    assert (values(y.scale_(2.0).transpose([2, 0, 1]).astype("float32")) == 2).all()


def test_a_freed_output_is_reused():
    address = normalised().data_ptr()
    assert cpu.pool_usage().idle_bytes == MIB
    assert normalised().data_ptr() == address


@pytest.mark.parametrize(
    "view",
    [lambda y: y[3:5], lambda y: y.reshape([-1]), lambda y: y.detach(), lambda y: y.transpose([1, 0])],
    ids=["slice", "reshape", "detach", "transpose"],
)
def test_a_view_keeps_its_memory(view):
    kept = view(normalised())
    assert cpu.pool_usage().idle_bytes == 0
    normalised(-1.0)
    cpu.empty_pool()
    assert (kept.numpy() == 1).all()
    del kept
    assert cpu.pool_usage().idle_bytes == MIB


def test_a_result_exported_through_dlpack_keeps_its_memory():
    imported = paddle.utils.dlpack.from_dlpack(paddle.utils.dlpack.to_dlpack(normalised()))
    normalised(-1.0)
    assert (imported.numpy() == 1).all()


def test_idle_memory_stays_under_the_cap():
    cpu.configure(pool_mb=3)
    outputs = [normalised() for _ in range(5)]
    del outputs
    assert cpu.pool_usage().idle_bytes == 3 * MIB
    normalised(mib=4)  # too large to keep, and no reason to drop the others
    assert cpu.pool_usage().idle_bytes == 3 * MIB
    cpu.configure(pool_mb=1)
    assert cpu.pool_usage().idle_bytes == MIB
    cpu.configure(pool_mb=0)
    assert (normalised().numpy() == 1).all()
    assert cpu.pool_usage().idle_bytes == 0


def test_changing_shapes_share_blocks():
    before = cpu.pool_usage().used_bytes
    for rows in range(256, 512, 3):
        nd.rms_norm(paddle.ones([rows, 1024]))
    assert cpu.pool_usage().used_bytes == before
    assert cpu.pool_usage().idle_bytes <= 8 * MIB


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced address-space limit")
def test_a_failed_allocation_is_a_memory_error_and_the_backend_lives_on(run_python):
    output = run_python(PROGRAMS / "failed_allocation.py", NORMDISPATCH_BACKENDS="cpu")
    assert output.split() == ["MemoryError", "1.0"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs enforced limits")
def test_under_a_resource_limit_idle_memory_leaves_room_for_paddle(run_python):
    output = run_python(PROGRAMS / "capped_memory.py", NORMDISPATCH_BACKENDS="cpu", NORMDISPATCH_NUM_THREADS="1")
    assert [0 < int(idle_mib) <= 32 for idle_mib in output.split()] == [True, True]


@pytest.mark.parametrize(
    ("membership", "limit", "usage", "statistics"),
    [
        ("0::/a/b", "a/memory.max", "memory.current", "anon 1\ninactive_file {0}\nactive_file {0}"),
        ("0::/", "memory.high", "memory.current", "anon 1\ninactive_file {0}\nactive_file {0}"),
        (
            "4:memory:/a",
            "memory/a/memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "rss 1\ninactive_file 0\nactive_file 0\ntotal_inactive_file {0}\ntotal_active_file {0}",
        ),
    ],
)
def test_idle_memory_is_given_back_as_a_cgroup_fills(tmp_path, request, membership, limit, usage, statistics):
    group = (tmp_path / limit).parent
    group.mkdir(parents=True, exist_ok=True)
    (tmp_path / "membership").write_text(membership)
    (tmp_path / limit).write_text(str(1000 * MIB))

    def idle_mib(used_mib, cached_mib):
        (group / usage).write_text(str(used_mib * MIB))
        (group / "memory.stat").write_text(statistics.format(cached_mib * MIB // 2))
        time.sleep(0.05)  # The pool measures its room every 20 ms at most.
        normalised()
        return cpu.pool_usage().idle_bytes // MIB

    outputs = [normalised() for _ in range(16)]
    del outputs
    request.addfinalizer(lambda: (_native.watch_cgroups(_machine.memory_caps()), idle_mib(0, 0)))
    _native.watch_cgroups(_machine.memory_caps(tmp_path / "membership", tmp_path))
    assert idle_mib(1000, cached_mib=120) == 16
    assert idle_mib(984, cached_mib=0) == 4  # It is an eighth of the 16 MiB left and the 16 that were idle.
    assert idle_mib(1000, cached_mib=0) == 0
