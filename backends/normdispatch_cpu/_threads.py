"""How many threads a kernel may use."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from pathlib import Path

import normdispatch as nd

# Paddle's launcher, torchrun, Open MPI, and MPICH or Intel MPI set these, in that order.
_LOCAL_RANK_COUNTS = ("PADDLE_LOCAL_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def max_threads() -> int:
    return nd.settings().num_threads or automatic_threads()


def automatic_threads() -> int:
    """Return this process's share of the cores that it may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, _own_cpu_quota())) // _own_local_ranks())


def local_ranks() -> int:
    """Count the ranks of this job that run on this host."""
    for name in _LOCAL_RANK_COUNTS:
        value = os.environ.get(name, "").strip()
        if value.isdecimal() and int(value) > 0:
            return int(value)
    # paddle.distributed.spawn sets only the endpoints.
    host = os.environ.get("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0]
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    return max(1, sum(endpoint.strip().rpartition(":")[0] == host for endpoint in endpoints)) if host else 1


def cpu_quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """Return the tightest CPU quota, in cores, of this process's cgroup and its ancestors, or infinity."""
    quota = float("inf")
    for group in _cpu_cgroups(membership, mount):
        fields = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        runtime, _, period = fields.partition(" ")
        if runtime.isdecimal() and period.isdecimal() and int(period) > 0:
            quota = min(quota, int(runtime) / int(period))
    return quota


def _cpu_cgroups(membership: Path, mount: Path) -> Iterator[Path]:
    for line in _read(membership).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        root = mount / "cpu" if controllers else mount  # version 2 names no controllers
        group = Path(path.lstrip("/"))
        yield from (root / ancestor for ancestor in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


# These are cached because each new shape needs them, and reading them costs more than a small kernel.
_own_cpu_quota = functools.cache(cpu_quota)
_own_local_ranks = functools.cache(local_ranks)
