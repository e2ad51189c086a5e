"""Check the layers of a pickle that holds several by name, through public names only."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle

import normdispatch as nd
from models.accuracy import assert_as_accurate, run_in_float64
from normdispatch.verify.tolerances import tolerance
from released.stored import load_json, wave
from support.tensors import assert_close

# Between them, these dtypes of the input and the weight tell every rounding from the others.
DTYPE_PAIRS = [
    ("bfloat16", "bfloat16"),
    ("float16", "float32"),
    ("float32", "bfloat16"),
    ("float32", "float16"),
    ("float64", "float32"),
]


class Case(NamedTuple):
    run: Callable  # It gave the stored results, so it must not change.
    calls: dict[str, int]
    stock_runs: bool = True  # Some stock classes need a kernel that a CPU lacks.
    is_model: bool = False  # One op's tolerance does not fit a chain of them.


def on_wave(*shape, **options):
    return lambda layer: layer(wave(*shape), **options)


def calls_by_op():
    """Batch norm may run fused or by its steps, and the last of them stands for the call."""
    stats, calls = nd.stats(), Counter()
    assert stats.fallbacks == ()
    for (op, _), count in stats.calls.items():
        if op in ("batch_norm.training", "batch_norm.normalise"):
            calls["batch_norm"] += count
        elif not op.startswith("batch_norm."):
            calls[op] += count
    return dict(calls)


def assert_runs_as_stored(layer, case, stored):
    nd.reset_stats()
    result = case.run(layer)
    assert result.dtype == paddle.float32
    assert calls_by_op() == case.calls, calls_by_op()
    if not case.is_model:
        assert_close(result, stored["float64"])
        return
    # A model magnifies float32 rounding, and the stored stock run is another machine's. So a float64 run is judged
    # closely.
    stock, exact = np.array(stored["stock"]), np.array(stored["float64"])
    np.testing.assert_allclose(result.numpy(), exact, rtol=0, atol=tolerance("float32").guard * np.abs(exact).max())
    assert_as_accurate(run_in_float64(layer, case.run).numpy(), stock, exact)


def assert_still_patched(file, name, layer, case):
    """The layer runs our ops and gives the stock result, `patch` knows it for patched, and `undo` restores it."""
    stored = load_json(f"{file}_results")[name]
    assert_runs_as_stored(layer, case, stored)
    patch = nd.patch(layer)
    assert [record.name for record in patch.patched if record.already_patched] == stored["patched"]
    patch.undo()
    if case.stock_runs:
        nd.reset_stats()
        case.run(layer)
        assert calls_by_op() == {}, calls_by_op()
    assert not any(record.already_patched for record in nd.patch(layer).patched)


def in_dtypes(layer, x_dtype, weight_dtype, call=lambda layer, x: layer(x)):
    """Call the layer with its parameters cast for this call only."""
    parameters = dict(layer._parameters)
    layer._parameters.update({name: it.astype(weight_dtype) for name, it in parameters.items() if it is not None})
    try:
        return call(layer, wave(8, 8).astype(x_dtype))
    finally:
        layer._parameters.update(parameters)


def assert_rounds_as_a_new_patch(layer, call=lambda layer, x: layer(x), switch=None):
    """Every rounding gives the same in float32. The tests of each library compare a new patch with its stock class.

    `switch` names the option of the config that selects a fused kernel, which rounds in another way.
    """

    def results():
        found = []
        for is_fused in (True, False) if switch else (False,):
            if switch:
                setattr(layer.config, switch, is_fused)
            outputs = (in_dtypes(layer, *dtypes, call) for dtypes in DTYPE_PAIRS)
            found += [(it.dtype, it.astype("float64").tolist()) for it in outputs]
        return found

    stored = results()
    nd.patch(layer).undo()
    assert [record.already_patched for record in nd.patch(layer).patched] == [False]
    assert stored == results()
