"""Judging what a kernel returned: its structure on every call, and now and then a sample of its values."""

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

# With so much weight, the allowance for a random walk is under a fifth of a percent of the values.
_AMPLE_SQUARES = 1e5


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


class Evidence:
    """What the values of one or more runs of a kernel have shown. It raises BadResultError once that is a fault."""

    def __init__(self, dtypes: Iterable[str | None]) -> None:
        self._precisions = tuple(dtypes)
        self._could_fail: dict[str, bool] = {}
        self._sums: dict[str, Array] = {}  # Each result has its drift, and the sum of its weights and of their squares.

    @property
    def is_conclusive(self) -> bool:
        """Whether the samples of every result could have shown a wrong value."""
        return all(self._could_fail.values())

    @property
    def is_scant(self) -> bool:
        """Whether some result has had so few values that their rounding could hide an error of a few percent."""
        return any(0 < squares < _AMPLE_SQUARES for _, _, squares in self._sums.values())

    def add(self, samples: Iterable[Sample]) -> Evidence:
        with np.errstate(all="ignore"):
            for sample in samples:
                self._add(sample, tolerance(*self._precisions, sample.dtype))
        return self

    def _add(self, sample: Sample, allowance: Tolerance) -> None:
        name, actual, expected, scale, dtype = sample
        allowed = allowance.guard * scale + allowance.floor
        # Where huge terms cancel, the allowed error alone may overflow, in either direction.
        may_overflow = np.sign(actual) * expected + allowed > LARGEST.get(dtype, math.inf)
        judged = np.isfinite(expected) & np.isfinite(allowed)
        errors = np.where(judged & ~(np.isinf(actual) & may_overflow & (scale > 0)), actual - expected, 0)
        wrong = ~(np.abs(errors) <= allowed) & judged  # It is written so that a NaN in the result counts as wrong.
        if wrong.any():
            raise BadResultError("values", _describe_mismatch(sample, wrong, name not in self._sums))
        self._could_fail[name] = self._could_fail.get(name) or bool((judged & (np.abs(expected) > allowed)).any())

        # Rounding errors have no direction, so their weighted sum grows only as a random walk does.
        weights = np.where(judged & (scale > 0), expected / allowed, 0)
        terms = weights * np.where(weights != 0, errors / allowed, 0), np.abs(weights), weights * weights
        own = np.array([it.sum() for it in terms])
        self._sums[name] = own + self._sums.get(name, 0)
        for drift, total, squares in own, self._sums[name]:
            if abs(drift) > allowance.systematic / allowance.guard * total + 0.5 * np.sqrt(squares):
                error = f"{abs(drift) / squares:.1%} too {'large' if drift > 0 else 'small'}"
                raise BadResultError("values", f"returned wrong values for {name}: they are {error} on average")


def _describe_mismatch(sample: Sample, wrong: Array, is_first: bool) -> str:
    if is_first and not sample.actual.any():
        return f"returned zeros for {sample.name}"
    actual, expected = sample.actual[wrong][0], sample.expected[wrong][0]
    return (
        f"returned wrong values for {sample.name}: {wrong.sum()} of {wrong.size} sampled, "
        f"such as {actual:.6g} where {expected:.6g} is right"
    )
