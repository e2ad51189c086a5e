"""Judging what a kernel returned: its structure on every call, and a sample of its values when a class is new."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.device import Device, device_of
from normdispatch.dispatch.dtypes import LARGEST, Array
from normdispatch.dispatch.paddle_private import fingerprint, is_allocated, read_elements, tensor_dtype
from normdispatch.dispatch.tensors import contiguous
from normdispatch.dispatch.tolerances import tolerance

_SAMPLED_ROWS = 6
_WATCHED_ELEMENTS = 64

UNWATCHED = contextlib.nullcontext()  # in place of `inputs_unchanged`


class BadResultError(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class ChangedInputError(BadResultError):
    pass


class Sample(NamedTuple):
    name: str
    actual: Array
    expected: Array  # not finite wherever there is no verdict to give
    scale: Array  # the summed size of the terms behind each expected value; 0 for one that must be exact
    dtype: str


def sample_positions(count: int, most: int = _SAMPLED_ROWS) -> list[int]:
    """The first, the last, and some between them, off any round number that a kernel's tiles would share."""
    if count <= most:
        return list(range(count))
    golden_ratio = 0.6180339887
    return sorted({0, count - 1, *(int(count * (step * golden_ratio % 1)) for step in range(1, most - 1))})


def check_structure(result: object, specs: Mapping[str, TensorSpec | None], device: Device) -> dict[str, Tensor]:
    """Name the tensors in a kernel's result, or raise BadResultError. It never waits for the device."""
    values = tuple(result) if isinstance(result, (tuple, list)) else (result,)
    if len(values) != len(specs):
        raise BadResultError("structure", f"returned {len(values)} values, not {len(specs)} ({', '.join(specs)})")
    return {
        name: _check_tensor(name, value, spec, device)
        for (name, spec), value in zip(specs.items(), values, strict=True)
        if spec is not None
    }


class StructureCheck:
    """`check_structure`, which takes a result that is just like the last sound one at a glance."""

    def __init__(self, specs: Mapping[str, TensorSpec | None], device: Device) -> None:
        self._specs, self._device = specs, device
        self._sound: Hashable = None

    def __call__(self, result: object) -> dict[str, Tensor]:
        values = tuple(result) if isinstance(result, (tuple, list)) else (result,)
        described = fingerprint(values)
        if described is not None and described == self._sound:
            return {name: value for (name, spec), value in zip(self._specs.items(), values, strict=True) if spec}
        tensors = check_structure(values, self._specs, self._device)
        if all(tensors.get(name, value) is value for name, value in zip(self._specs, values, strict=True)):
            self._sound = described
        return tensors


def _check_tensor(name: str, value: object, spec: TensorSpec, device: Device) -> Tensor:
    if not isinstance(value, Tensor):
        raise BadResultError("structure", f"returned {type(value).__name__} for {name}, not a tensor")
    if not is_allocated(value):
        raise BadResultError("unallocated", f"returned an unallocated tensor for {name}")
    if not value.is_dense():
        raise BadResultError("structure", f"returned a tensor that is not dense for {name}")
    if tuple(value.shape) != spec.shape:
        raise BadResultError("shape", f"returned shape {list(value.shape)} for {name}, not {list(spec.shape)}")
    if tensor_dtype(value) != spec.dtype:
        raise BadResultError("dtype", f"returned {tensor_dtype(value)} for {name}, not {spec.dtype}")
    if not device.holds(value):
        raise BadResultError("device", f"returned {name} on {device_of(value)}, not on {device}")
    return contiguous(value)


@contextlib.contextmanager
def inputs_unchanged(inputs: Mapping[str, Tensor], wholly: bool) -> Iterator[None]:
    """Watch both ends of each input while a kernel runs. A fallback would start from what the kernel left there."""
    before = {name: _ends(tensor, wholly) for name, tensor in inputs.items()}
    try:
        yield
    finally:
        for name, tensor in inputs.items():
            if not is_allocated(tensor) or _ends(tensor, wholly) != before[name]:
                raise ChangedInputError("changed input", f"changed {name}, which is an input")


def _ends(tensor: Tensor, wholly: bool) -> list[bytes]:
    size = math.prod(tensor.shape)
    count = size if wholly else min(size, _WATCHED_ELEMENTS)
    return [read_elements(tensor, start, start + count).tobytes() for start in {0, size - count}]


def check_no_alias(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
    owners = {tensor.data_ptr(): name for name, tensor in inputs.items()}
    for name, tensor in outputs.items():
        if (owner := owners.setdefault(tensor.data_ptr(), name)) != name:
            raise BadResultError("alias", f"returned the memory of {owner} for {name}")


def check_values(samples: Iterable[Sample], dtypes: Iterable[str | None]) -> bool:
    """Raise BadResultError on a wrong value. Return whether the samples could have shown one."""
    precisions = tuple(dtypes)
    conclusive = []
    with np.errstate(all="ignore"):
        for sample in samples:
            allowance = tolerance(*precisions, sample.dtype)
            allowed = allowance.guard * sample.scale + allowance.floor
            judged = np.isfinite(sample.expected) & np.isfinite(allowed)
            may_overflow = (np.abs(sample.expected) + allowed > LARGEST[sample.dtype]) & (sample.scale > 0)
            overflowed = may_overflow & (sample.actual == np.copysign(np.inf, sample.expected))
            # Written so that a NaN in the result counts as wrong.
            wrong = judged & ~overflowed & ~(np.abs(sample.actual - sample.expected) <= allowed)
            if wrong.any():
                raise BadResultError("values", _describe_mismatch(sample, wrong))
            conclusive.append(bool((judged & (np.abs(sample.expected) > allowed)).any()))
    return all(conclusive)


def _describe_mismatch(sample: Sample, wrong: Array) -> str:
    if not sample.actual.any():
        return f"returned zeros for {sample.name}"
    actual, expected = sample.actual[wrong][0], sample.expected[wrong][0]
    return (
        f"returned wrong values for {sample.name}: {wrong.sum()} of {wrong.size} sampled, "
        f"such as {actual:.6g} where {expected:.6g} is right"
    )
