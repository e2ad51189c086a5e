"""What a run records of each tensor, and when two runs differ."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from normdispatch.diagnostics.findings import UNALLOCATED
from normdispatch.dispatch.contract import BACKWARD, FORWARD
from normdispatch.dtypes import Array
from normdispatch.testing.findings import WRONG
from normdispatch.verify.tolerances import tolerance

ONE_RANK = "comparing whole runs follows one rank. Run one rank, without paddle.distributed.launch or spawn"

# These say which kernels a watched run has not checked.
TOO_LARGE = "Calls that were too large to check one by one"
NO_TWIN = "Kernels that take other than dense tensors"
RANDOM_VALUES = "The values of random kernels, but for NaN"

AVOIDED = "avoided"  # This is the status of a call that has ended an earlier run.

OUTPUT, READ, INPUT_GRADIENT, GRADIENT, UPDATE = "output", "value", "input's gradient", "gradient", "update"
OPTIMIZER = "optimizer"
_PHASES = {OUTPUT: FORWARD, READ: FORWARD, INPUT_GRADIENT: BACKWARD, GRADIENT: BACKWARD, UPDATE: OPTIMIZER}

# The count is a prime, so that a tensor's rows do not line up with the sums.
_SUMS = 251
_LARGEST = 1e30
# A sound device may move a tensor this many times as far as the nudged runs did.
_MARGIN = 5
# A gradient this much smaller than the largest may be nothing but rounding, as that of a bias before a norm is.
_NEGLIGIBLE = 1e-5


class Key(NamedTuple):
    layer: str
    kind: str
    name: str  # This is a parameter's name, or a tensor's place among several.
    occurrence: int = 0

    @property
    def phase(self) -> str:
        return _PHASES[self.kind]

    @property
    def subject(self) -> str:
        return f"the {self.kind} of {self.name}" if self.kind in (GRADIENT, UPDATE) else f"the {self.kind}{self.name}"


class Digest(NamedTuple):
    """Randomly weighted sums of all the values. Two digests are about as far apart as their tensors."""

    shape: tuple[int, ...]
    dtype: str
    not_finite: int
    sums: Array

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self.sums))

    def distance(self, other: Digest | None) -> float:
        if other is None or (self.shape, self.not_finite) != (other.shape, other.not_finite):
            return math.inf
        return float(np.linalg.norm(self.sums - other.sums))


Records = Mapping[Key, Digest | None]  # None stands for a tensor without memory.


class Symptom(NamedTuple):
    status: str
    layer: str | None
    phase: str
    detail: str


def has_several_ranks() -> bool:
    return os.environ.get("PADDLE_TRAINERS_NUM", "").strip() not in ("", "0", "1")


def digest(values: Array, dtype: str) -> Digest:
    rows = np.zeros((-(-values.size // _SUMS), _SUMS))
    rows.reshape(-1)[: values.size] = values.reshape(-1)
    is_finite = np.isfinite(rows)
    rows[~is_finite] = 0
    draws = np.random.default_rng(0).uniform(-1, 1, len(rows))
    sums = (draws + np.sign(draws) / 2) @ rows.clip(-_LARGEST, _LARGEST, out=rows)
    return Digest(values.shape, dtype, rows.size - int(np.count_nonzero(is_finite)), sums)


def nudged(values: Array, dtype: str, direction: int) -> Array:
    """Move each value by about as much as TF32 or the dtype itself rounds it."""
    draws = np.random.default_rng(values.size).standard_normal(values.shape)
    return np.asarray(values * (1 + direction * max(1e-4, tolerance(dtype).relative) * draws))


def first_difference(records: Records, reference: Records, nudged_runs: Sequence[Records] = ()) -> Symptom | None:
    """`nudged_runs` are references with nudged parameters. They show how far rounding alone can move each tensor."""
    limits = dict(_limits(reference, nudged_runs))
    for key, found in records.items():
        wanted = reference.get(key)
        if wanted is not None and wanted.distance(found) > limits[key]:
            return _symptom(key, found, wanted)
    return None


def first_missing(records: Records, reference: Records, nudged_runs: Sequence[Records] = ()) -> Symptom | None:
    """A read may depend on the clock, as a progress line does. It counts only if the script then ended another way."""
    has_ended_alike = next(reversed(list(reference)), None) in records
    for key in reference:
        if key not in records and all(key in it for it in nudged_runs) and not (key.kind == READ and has_ended_alike):
            return Symptom(WRONG, key.layer, key.phase, "the script took another way, and never got here")
    return None


def first_impossible(records: Records, reference: Records) -> Symptom | None:
    """Find what no other draw of random numbers explains."""
    for key, found in records.items():
        if (wanted := reference.get(key)) and (found is None or (found.not_finite and not wanted.not_finite)):
            return _symptom(key, found, wanted)
    return None


def _symptom(key: Key, found: Digest | None, wanted: Digest) -> Symptom:
    status = UNALLOCATED if found is None else WRONG
    return Symptom(status, key.layer, key.phase, f"{key.subject} {_how_it_differs(found, wanted)}")


def _limits(reference: Records, nudged_runs: Sequence[Records]) -> Iterator[tuple[Key, float]]:
    digests = {key: it for key, it in reference.items() if it is not None}
    halves = {"float16", "bfloat16"} & {it.dtype for it in digests.values()}
    # Many devices multiply float32 with the ten bits of float16.
    relative = tolerance(*halves).guard if halves else tolerance("float16").systematic
    roots = {key: math.sqrt(max(math.prod(it.shape), 1)) for key, it in digests.items()}
    largest = dict.fromkeys(_PHASES, 0.0)
    for key, it in digests.items():
        if key.kind == READ:
            largest[READ] = 1.0  # A script may print a residual, which is nothing but rounding.
        elif key.phase != FORWARD:
            largest[key.kind] = max(largest[key.kind], it.norm / roots[key])
    for key, it in digests.items():
        moved = max((it.distance(run.get(key)) for run in nudged_runs), default=0.0)
        yield key, max(relative * it.norm, _MARGIN * moved, _NEGLIGIBLE * largest[key.kind] * roots[key])


def _how_it_differs(found: Digest | None, wanted: Digest) -> str:
    if found is None:
        return "has no memory"
    if found.shape != wanted.shape:
        return f"has the shape {list(found.shape)}, not {list(wanted.shape)}"
    if found.not_finite != wanted.not_finite:
        return f"has {found.not_finite} values that are NaN or infinite, not {wanted.not_finite}"
    if not found.norm or not wanted.norm:
        return "should be zero" if found.norm else "is zero"
    if np.linalg.norm(found.sums + wanted.sums) < wanted.norm / 100:
        return "has the wrong sign"
    return f"is off by {float(f'{100 * wanted.distance(found) / wanted.norm:.2g}'):g}%"
