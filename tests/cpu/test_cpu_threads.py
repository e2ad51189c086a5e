import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import normdispatch as nd
from normdispatch_cpu import _machine, _threads
from support.tensors import normal, tensor

PROGRAMS = Path(__file__).with_name("programs")

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and sets the affinity")


def test_concurrent_callers_get_their_own_results():
    nd.configure(num_threads=3)
    inputs = [tensor(normal(300 + 50 * seed, 1024, seed=seed)) for seed in range(6)]
    expected = [nd.rms_norm(x).numpy().tobytes() for x in inputs]

    def distinct_results(x):
        with nd.use_backends("cpu"):
            return {nd.rms_norm(x).numpy().tobytes() for _ in range(25)}

    with ThreadPoolExecutor(len(inputs)) as callers:
        assert list(callers.map(distinct_results, inputs)) == [{result} for result in expected]


@linux_only
def test_workers_start_on_demand_and_again_after_a_fork(run_python):
    output = run_python(
        PROGRAMS / "workers_after_fork.py",
        NORMDISPATCH_BACKENDS="cpu",
        NORMDISPATCH_NUM_THREADS="3",
        NORMDISPATCH_VERIFY="off",
    )
    assert output.split() == ["0", "2", "0"] + ["2"] * 5


def test_the_interpreter_exits_cleanly_while_a_daemon_thread_is_in_a_kernel(run_python):
    run_python(PROGRAMS / "exit_during_kernel.py", NORMDISPATCH_BACKENDS="cpu", NORMDISPATCH_NUM_THREADS="2")


@linux_only
def test_the_automatic_count_follows_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert _threads.automatic_threads() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(("quota", "ranks", "expected"), [(float("inf"), 1, 16), (6.5, 1, 6), (12, 4, 3), (0.5, 2, 1)])
def test_the_automatic_count_is_this_ranks_share(monkeypatch, quota, ranks, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(_threads, "_own_cpu_quota", lambda: quota)
    monkeypatch.setattr(_threads, "_own_local_ranks", lambda: ranks)
    assert _threads.automatic_threads() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 1),
        ({"PADDLE_LOCAL_SIZE": "4"}, 4),
        ({"PADDLE_LOCAL_SIZE": "many", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, 3),
        ({"PADDLE_CURRENT_ENDPOINT": "a:2", "PADDLE_TRAINER_ENDPOINTS": "a:1,a:2,b:1"}, 2),
    ],
)
def test_local_ranks(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert _threads.local_ranks() == expected


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "400000 100000"}, 2.5),
        ("3:cpu,cpuacct:/hidden", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
        ("", {}, float("inf")),
    ],
)
def test_cgroup_quota(tmp_path, membership, files, expected):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert _machine.cpu_quota(tmp_path / "membership", tmp_path) == expected
