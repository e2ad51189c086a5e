"""Runs the rows of the primitive table on a device. Data goes in and out by copies alone, which need no kernel."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from normdispatch._paddle.tensors import is_allocated
from normdispatch.diagnostics.child import worker
from normdispatch.diagnostics.findings import CPU_FALLBACK, MISSING, NATIVE, UNALLOCATED, Primitive
from normdispatch.diagnostics.primitive_table import ROWS, VARIANTS
from normdispatch.diagnostics.primitive_table.row import EMPTY, SIZES, ZERO_D, Row
from normdispatch.dtypes import HALVES, Array, dtype_name, narrow, widen
from normdispatch.errors import STRIDE_FLAG, describe_exception
from normdispatch.testing.findings import RAISES, RUNNING, WRONG
from normdispatch.testing.survey import device_answers
from normdispatch.verify.tolerances import tolerance

_FALLBACK_FLAG = "FLAGS_enable_api_kernel_fallback"

# Makes new inputs, and returns the call under test with what it should give.
_Setup = Callable[[Row, str], tuple[Callable[[], Sequence[Any]], Sequence[Array]]]


class _FaultError(Exception):
    def __init__(self, status: str, detail: str) -> None:
        self.status, self.detail = status, detail


def audit(device: str, names: list[str], black_list: list[str]) -> None:
    """Note each primitive before each call, as running, and then with what was found.

    It stops early if the device is left unusable. The backward of a faulty forward cannot be judged, and is left out.
    """
    worker.note(Primitive(names[0], RUNNING))
    previous = paddle.get_device()
    paddle.set_device(device)
    try:
        _audit_rows([(ROWS | VARIANTS)[name] for name in names], black_list)
    finally:
        paddle.set_device(previous)  # This child may go on to other jobs.


def _audit_rows(rows: Sequence[Row], black_list: list[str]) -> None:
    for row in rows:
        found = _examine(row.name, row, _forward, not set(row.op.split(",")).isdisjoint(black_list))
        if row.gradients is not None and not found.is_faulty:
            found = _examine(row.backward_name, row, _backward, row.backward_op in black_list)
        if found.status == RAISES and not device_answers():
            worker.retire_after_this_job()
            return


def _examine(name: str, row: Row, setup: _Setup, is_black_listed: bool) -> Primitive:
    found = Primitive(name, NATIVE)
    for size in ["small"] if row.variant else SIZES:
        where = "on large tensors " if size == "large" else ""
        worker.note(Primitive(name, RUNNING, where))
        try:
            _compare(row, *setup(row, size))
            # With the fallback off Paddle ignores its black list, and would run the kernel that it is there to avoid.
            if is_black_listed and not (row.is_strided and _is_on(STRIDE_FLAG)):
                found = Primitive(name, CPU_FALLBACK, "on the black list")
            elif size == "small" and _needs_fallback(setup(row, size)[0]):
                found = Primitive(name, CPU_FALLBACK, "has no kernel, so Paddle runs it on the CPU")
        except Exception as error:
            fault = _as_fault(error)
            found = Primitive(name, fault.status, where + fault.detail)
            break
    worker.note(found)
    return found


def _forward(row: Row, size: str) -> tuple[Callable[[], Sequence[Any]], Sequence[Array]]:
    arrays = _inputs(row, size)
    if row.variant in HALVES:
        arrays = [widen(narrow(it, row.variant)) if it.dtype == np.float64 else it for it in arrays]
    if row.variant == EMPTY:
        arrays = [it[:0] if it.ndim == max(other.ndim for other in arrays) else it for it in arrays]
    if row.variant == ZERO_D:  # NumPy has no last axis there, so it gets one of length 1.
        arrays = [it.ravel()[:1] for it in arrays]
    expected = _several(row.expect(*arrays))
    if row.variant == ZERO_D:
        arrays, expected = [it.reshape(()) for it in arrays], tuple(np.reshape(it, ()) for it in expected)
    tensors = [_tensor(array, dtype=row.variant if row.variant in HALVES else "float32") for array in arrays]
    return lambda: _several(row.run(paddle, *tensors)), expected


def _several(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


def _backward(row: Row, size: str) -> tuple[Callable[[], Sequence[Any]], Sequence[Array]]:
    assert row.gradients is not None
    arrays = _inputs(row, size)
    y = row.expect(*arrays)
    grad = _values(np.random.default_rng(1), "", y.shape, size)
    expected = row.gradients(grad, y, *arrays)
    trained = [position for position, array in enumerate(arrays) if array.dtype == np.float64][: len(expected)]
    tensors = [_tensor(array, trainable=position in trained) for position, array in enumerate(arrays)]
    leaves = [tensors[position] for position in trained]
    return functools.partial(paddle.grad, row.run(paddle, *tensors), leaves, _tensor(grad)), expected


@functools.lru_cache(maxsize=len(SIZES))
def _inputs(row: Row, size: str) -> list[Array]:
    random = np.random.default_rng(0)
    parts = (text.partition(":") for text in row.inputs.split())
    return [
        _values(random, kind, [SIZES[size].get(axis) or int(axis) for axis in axes], size) for axes, _, kind in parts
    ]


def _values(random: np.random.Generator, kind: str, shape: Sequence[int], size: str) -> Array:
    if kind == "index":
        return random.integers(SIZES[size]["m"], size=shape)
    if kind == "order":
        return random.permutation(SIZES[size]["m"])[: shape[0]]
    if kind == "fraction":
        return random.uniform(0.05, 0.95, shape).astype(np.float32).astype(np.float64)
    normal = random.standard_normal(shape, np.float32)
    if kind == "bool":
        return normal > 0
    floats = {"": normal, "wide": 4 * normal, "positive": np.abs(normal) + np.float32(0.5), "whole": normal.round()}
    return np.asarray(floats[kind], np.float64)


def _narrowed(values: Array) -> Array:
    return values.astype(np.float32) if values.dtype == np.float64 else values


def _tensor(values: Array, trainable: bool = False, dtype: str = "float32") -> Tensor:
    return paddle.to_tensor(
        narrow(values, dtype) if values.dtype == np.float64 else values, stop_gradient=not trainable
    )


def _compare(row: Row, call: Callable[[], Sequence[Any]], expected: Sequence[Array]) -> None:
    # GPUs may multiply float32 in TF32, which has float16's ten bits.
    limit = tolerance("float32", "float16" if row.is_product else None, row.variant).guard
    for result, wanted in zip(call(), expected, strict=True):
        if result is None or not is_allocated(result):
            raise _FaultError(UNALLOCATED, "returns a tensor without memory")
        got, dtype = result.numpy(), _narrowed(wanted).dtype
        if row.variant in HALVES and dtype_name(result.dtype) == row.variant:
            got = widen(got).astype(np.float32)
        if (got.shape, got.dtype) != (wanted.shape, dtype):
            raise _FaultError(WRONG, f"returns {got.dtype} {list(got.shape)}, not {dtype} {list(wanted.shape)}")
        if dtype != np.float32 or not got.size:
            if count := np.count_nonzero(got != wanted):
                raise _FaultError(WRONG, f"gets {count} of {got.size} values wrong")
        elif not np.isfinite(got).all():
            raise _FaultError(WRONG, "returns NaN or infinity")
        # Adding the mean size allows for a value whose terms cancelled.
        elif (error := (np.abs(got - wanted) / (np.abs(wanted) + np.abs(wanted).mean() + 1e-30)).max()) > limit:
            raise _FaultError(WRONG, f"is off by {error:.2g} of the values' scale" if got.any() else "returns zeros")


def _as_fault(error: Exception) -> _FaultError:
    if isinstance(error, _FaultError):
        return error
    if _is_missing_kernel(error):
        return _FaultError(MISSING, "needs a kernel that the device lacks, and Paddle does not fall back")
    return _FaultError(RAISES, f"raises {describe_exception(error)}")


def _is_missing_kernel(error: Exception) -> bool:
    text = describe_exception(error)
    return "kernel" in text and "not registered" in text


def _needs_fallback(call: Callable[[], Sequence[Any]]) -> bool:
    """Run the call with the fallback forbidden, because a fallback's result still has the device as its place."""
    previous = _is_on(_FALLBACK_FLAG)
    paddle.set_flags({_FALLBACK_FLAG: False})
    try:
        call()
    except Exception as error:
        if _is_missing_kernel(error):
            return True
        raise
    finally:
        paddle.set_flags({_FALLBACK_FLAG: previous})
    return False


def _is_on(flag: str) -> bool:
    return bool(paddle.get_flags(flag)[flag])


if __name__ == "__main__":  # The report has the doctor watch these rows, for its reproducers.
    for name in sys.argv[1:]:
        row = next(it for it in (ROWS | VARIANTS).values() if name in (it.name, it.backward_name))
        for size in ["small"] if row.variant else SIZES:
            for result in (_forward if name == row.name else _backward)(row, size)[0]():
                result.numpy()
