"""Judging what a kernel returned: its structure on every call, and a sample of its values when a class is new."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import numpy as np
from paddle import Tensor

from normdispatch._paddle.devices import Device, device_at, is_on_host
from normdispatch._paddle.tensors import Tensors, contiguous, is_allocated, read_elements, tensor_dtype
from normdispatch.dtypes import LARGEST, Array
from normdispatch.verify.sampling import BLOCK_VALUES, Reader, Sample
from normdispatch.verify.terms import TensorSpec
from normdispatch.verify.tolerances import Tolerance, tolerance

Result = TypeVar("Result")


class BadResultError(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class ChangedInputError(BadResultError):
    pass


def readers(tensors: Tensors) -> dict[str, Reader]:
    return {name: Reader(tuple(it.shape), tensor_dtype(it), _ranges_of(it)) for name, it in tensors.items()}


def _ranges_of(tensor: Tensor) -> Callable[[int, int], Array]:
    """Each copy from a device waits for it, so a small tensor is copied once and whole."""
    size, read = math.prod(tensor.shape), functools.partial(read_elements, contiguous(tensor))
    if is_on_host(tensor) or size > 2 * BLOCK_VALUES:
        return read
    whole = functools.cache(lambda: read(0, size))
    return lambda start, stop: whole()[start:stop].copy()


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
        raise BadResultError("device", f"returned {name} on {device_at(value.place)}, not on {device}")
    return contiguous(value)


def leaving_unchanged(inputs: Tensors, watched: int, run: Callable[[], Result]) -> Result:
    """Watch so many values at both ends of each input, since a fallback would start from what the kernel left there."""

    def ends(tensor: Tensor) -> list[bytes]:
        size, read = math.prod(tensor.shape), _ranges_of(tensor)
        count = min(size, watched)
        return [read(start, start + count).tobytes() for start in {0, size - count}]

    before = {name: ends(tensor) for name, tensor in inputs.items()}
    try:
        return run()
    finally:
        for name, tensor in inputs.items():
            if not is_allocated(tensor) or ends(tensor) != before[name]:
                raise ChangedInputError("changed input", f"changed {name}, which is an input")


def check_no_alias(inputs: Tensors, outputs: Tensors) -> None:
    owners = {tensor.data_ptr(): name for name, tensor in inputs.items()}
    for name, tensor in outputs.items():
        if (owner := owners.setdefault(tensor.data_ptr(), name)) != name:
            raise BadResultError("alias", f"returned the memory of {owner} for {name}")


def check_values(samples: Iterable[Sample], dtypes: Iterable[str | None]) -> bool:
    """Raise BadResultError on a wrong value. Return whether the samples of every result could have shown one."""
    precisions = tuple(dtypes)
    is_conclusive: dict[str, bool] = {}
    with np.errstate(all="ignore"):
        for sample in samples:
            could_fail = _check_sample(sample, tolerance(*precisions, sample.dtype), sample.name not in is_conclusive)
            is_conclusive[sample.name] = could_fail or is_conclusive.get(sample.name, False)
    return all(is_conclusive.values())


def _check_sample(sample: Sample, allowance: Tolerance, is_first: bool) -> bool:
    name, actual, expected, scale, dtype = sample
    allowed = allowance.guard * scale + allowance.floor
    # Where huge terms cancel, the allowed error alone may overflow, in either direction.
    overflowed = np.isinf(actual) & (np.sign(actual) * expected + allowed > LARGEST.get(dtype, math.inf)) & (scale > 0)
    judged = np.isfinite(expected) & np.isfinite(allowed)
    errors = np.where(judged & ~overflowed, actual - expected, 0)
    wrong = ~(np.abs(errors) <= allowed) & judged  # It is written so that a NaN in the result counts as wrong.
    if wrong.any():
        raise BadResultError("values", _describe_mismatch(sample, wrong, is_first))

    # Rounding errors have no direction, so their weighted sum grows only as a random walk does.
    weights = np.where(judged & (scale > 0), expected / allowed, 0)
    drift = np.sum(weights * np.where(weights != 0, errors / allowed, 0))
    squares = np.sum(weights * weights)
    if abs(drift) > allowance.systematic / allowance.guard * np.abs(weights).sum() + 0.5 * np.sqrt(squares):
        direction = "large" if drift > 0 else "small"
        detail = f"returned wrong values for {name}: they are {abs(drift) / squares:.1%} too {direction} on average"
        raise BadResultError("values", detail)
    return bool((judged & (np.abs(expected) > allowed)).any())


def _describe_mismatch(sample: Sample, wrong: Array, is_first: bool) -> str:
    if is_first and not sample.actual.any():
        return f"returned zeros for {sample.name}"
    actual, expected = sample.actual[wrong][0], sample.expected[wrong][0]
    return (
        f"returned wrong values for {sample.name}: {wrong.sum()} of {wrong.size} sampled, "
        f"such as {actual:.6g} where {expected:.6g} is right"
    )
