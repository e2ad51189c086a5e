"""Runs one of Paddle's kernels on a device and on the CPU. It exits with 0 only if the two agree.

It needs only Paddle and NumPy. `normdispatch doctor` wrote it, and the call is at its end.
"""

from __future__ import annotations

import faulthandler
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import paddle

CPU_HAS_RUN = "The CPU has run the call."
NO_MEMORY = "has no memory."
FLOATS = "float16", "bfloat16", "float32", "float64"
# These kernels have no op of their own name.
OTHER_OPS = {
    "contiguous": lambda x: x.transpose(list(range(x.ndim))[::-1]).contiguous(),
    "determinant": paddle.linalg.det,
    "grad_add": paddle.add,
}


def values_for(call: dict[str, Any], index: int, shape: list[int], dtype: str) -> Any:
    """`call["values"]` is "normal", "positive", or the name of a file. NumPy holds bfloat16 as uint16."""
    random, stored = np.random.default_rng(index), "uint16" if dtype == "bfloat16" else dtype
    if call["values"].endswith(".npz"):
        data = np.load(Path(__file__).parent / call["values"])[f"arr_{index}"]
        return data.view(stored).reshape(shape) if data.size else np.zeros(shape, stored)
    if dtype not in FLOATS:
        return random.integers(0, 2, shape).astype(stored)
    values = np.asarray(random.normal(size=shape) if call["values"] == "normal" else random.uniform(0.5, 1, shape))
    return (
        (values.astype("float32").view("uint32") >> 16).astype(stored) if stored == "uint16" else values.astype(stored)
    )


def widened(values: Any, dtype: str = "float64") -> Any:
    if values.dtype == np.uint16:
        values = np.asarray(values.astype("uint32") << 16).view("float32")
    return np.asarray(values, dtype) if values.dtype.kind == "f" else values


def run(call: dict[str, Any], device: str, floats: str | None = None) -> list[Any]:
    """`floats` replaces the dtype of all that is a float."""
    place, numbers = paddle.set_device(device), itertools.count()

    def argument(given: Any) -> Any:
        if isinstance(given, list):
            return [argument(it) for it in given]
        index = next(numbers)
        if given is None:
            return None
        values = np.asarray(values_for(call, index, given["shape"], given["dtype"]))
        return paddle.to_tensor(widened(values, floats) if floats else values, place=place)

    def attribute(given: Any) -> Any:
        if isinstance(given, dict):
            return getattr(paddle, floats if floats and given["dtype"] in FLOATS else given["dtype"])
        return float(given[0]) if isinstance(given, tuple) else given

    name, ops = call["name"].removesuffix("_raw"), paddle._C_ops
    op = OTHER_OPS.get(name) or getattr(ops, name, None) or getattr(ops, f"{name}_")
    results = op(*map(argument, call["inputs"]), *map(attribute, call["attributes"]), *[place] * (not call["inputs"]))
    found = [it if it is not None and it._is_initialized() else None for it in paddle.utils.flatten(results)]
    return [None if it is None else widened(np.asarray(it.numpy())) for it in found]


def reference(call: dict[str, Any]) -> list[Any]:
    try:
        return run(call, "cpu", "float64")
    except (RuntimeError, ValueError):
        return run(call, "cpu", "float32")


def fault_in(call: dict[str, Any], expected: list[Any]) -> str | None:
    for index, (actual, right) in enumerate(zip(run(call, call["device"]), expected, strict=True)):
        if right is None or index in call["uncompared"]:
            continue
        if actual is None:
            return f"Output {index} {NO_MEMORY}"
        if actual.shape != right.shape:
            return f"Output {index} has the shape {actual.shape}, not {right.shape}."
        is_known = np.isfinite(right)
        actual, right = (np.asarray(it[is_known], np.result_type(right, np.float64)) for it in (actual, right))
        if not right.size or (call["is_random"] and np.isfinite(actual).all()):
            continue
        error = np.nan_to_num(np.abs(actual - right), nan=np.inf)
        # Rounding errors have no direction, so a smaller error counts if all values share it.
        is_biased = right.size >= 64 and abs(np.vdot(right, actual - right)) > call["bias"] * abs(np.vdot(right, right))
        if is_biased or (error > call["tolerance"] * (np.abs(right) + np.abs(right).mean())).any():
            return f"Output {index} has {actual[error.argmax()]:.7g} where {right[error.argmax()]:.7g} is right."
    return None


def main(call: dict[str, Any]) -> None:
    expected = reference(call)
    print(CPU_HAS_RUN, flush=True)
    faulthandler.dump_traceback_later(call["time_limit"], exit=True)
    if fault := fault_in(call, expected):
        raise SystemExit(fault)
    print(f"{call['name']} is right on {call['device']}.")
