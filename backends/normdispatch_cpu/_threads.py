"""How many threads a kernel may use."""

from __future__ import annotations

import functools
import os

import normdispatch as nd

from ._machine import cpu_quota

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


# These are cached because each new shape needs them, and reading them costs more than a small kernel.
_own_cpu_quota = functools.cache(cpu_quota)
_own_local_ranks = functools.cache(local_ranks)
