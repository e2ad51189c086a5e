"""Calls every public function and layer with bad arguments. Run it in a child, since a failure may be a crash."""

import decimal
import fractions
import itertools
import math
import random
import re
import warnings

import numpy as np
import paddle

import normdispatch as nd
from normdispatch.dtypes import FLOATS
from support.tensors import normal, tensor

# An AttributeError or a bare RuntimeError would come from inside, and name no argument.
REFUSALS = TypeError, ValueError
OTHER_DTYPES = "bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "float8_e4m3fn", "float8_e5m2"
EXTREMES = 0, 1e-50, 1e-40, 1e30, 3e38
NUMBERS = *EXTREMES, -1, 2, 0.5, 1e39, -1e39, 1e308, 2**63, 10**400, math.nan, math.inf, np.float16(2)
ODDITIES = None, True, "", "text", b"x", 1j, [], [1.0], (2, 3), {}, object(), int, np.ones(3), np.array(0.5)
EXACT = fractions.Fraction(1, 3), fractions.Fraction(10**400), decimal.Decimal("0.5")

_ROWS, _SCORES, _IMAGES = (2, 3, 4), (2, 2, 3, 4), (2, 4, 3)
_NORM = {"weight": (4,), "bias": (4,)}, {"epsilon": 1e-6, "begin_norm_axis": -1, "weight_offset": 0.0}
_NORM[1].update(round_to=None, out_dtype=None)
_MASKS = {"mask": (2, 1, 3, 4), "padding_mask": (2, 4)}
_STATISTICS = {"x": _IMAGES, **dict.fromkeys(("running_mean", "running_var", "weight", "bias"), (4,))}
_BATCH = {"training": True, "momentum": 0.9, "epsilon": 1e-5, "data_format": "NCHW", "use_global_stats": None}
_GROUPS = {"epsilon": 1e-5, "data_format": "NCHW"}
_PARAMETERS = {"epsilon": 1e-5, "weight_attr": None, "bias_attr": None}
_BATCH_LAYER = {"num_features": 4, "momentum": 0.9, "data_format": "NCHW", "name": None, "use_global_stats": None}
_QUANTISATION = {"quant_scale": 0.5, "quant_round_type": 0, "quant_max_bound": 127, "quant_min_bound": -127}


def _through(layer):
    def call(x, **options):
        return layer(**options)(x)

    call.__name__ = layer.__name__
    return call


# A function, the shapes of its tensors, and its options: together a valid call.
CALLS = [
    (nd.rms_norm, {"x": _ROWS, **_NORM[0]}, _NORM[1]),
    (nd.add_rms_norm, {"x": _ROWS, "residual": _ROWS, "weight": (3, 4)}, {**_NORM[1], "begin_norm_axis": 1}),
    (nd.rms_norm, {"x": _ROWS, "gate": _ROWS}, {"begin_norm_axis": 1}),
    (nd.layer_norm, {"x": _ROWS, **_NORM[0]}, {"epsilon": 1e-5, "weight_offset": 0.0, "out_dtype": None}),
    (nd.add_layer_norm, {"x": _ROWS, "residual": _ROWS, "bias": (3, 4)}, {"begin_norm_axis": 1}),
    (nd.group_norm, {"x": _IMAGES, **_NORM[0]}, {"num_groups": 2, **_GROUPS, "activation": None}),
    (nd.instance_norm, {"x": _IMAGES, "weight": (4,)}, _GROUPS),
    (nd.mask_add, {"scores": _SCORES, **_MASKS, "mask": (3, 4)}, {"causal": True}),
    (nd.masked_softmax, {"scores": _SCORES, **_MASKS}, {"causal": False, "scale": 0.5}),
    (nd.masked_mean, {"values": _ROWS, "mask": (2, 3, 1)}, {}),
    (
        nd.attention,
        {"query": (2, 3, 2, 4), "key": (2, 4, 1, 4), "value": (2, 4, 1, 4), **_MASKS},
        {"causal": False, "scale": None, "dropout": 0.0, "training": True, "return_weights": False},
    ),
    (
        nd.attention,
        {"query": (2, 3, 2, 4), "key": (2, 4, 1, 4), "value": (2, 4, 1, 4), "sinks": (2,)},
        {"window": 2, "softcap": 3.0, "startend_row_indices": None},
    ),
    (nd.batch_norm, _STATISTICS, _BATCH),
    (nd.sync_batch_norm, _STATISTICS, {**_BATCH, "training": False, "group": None}),
    (
        nd.compat.fused_rms_norm,
        {"x": _ROWS, "norm_weight": (4,), "norm_bias": (4,), "bias": (4,), "residual": _ROWS},
        {"epsilon": 1e-6, "begin_norm_axis": 2, **_QUANTISATION},
    ),
    (nd.device_of, {"tensor": _ROWS}, {}),
    (
        _through(nd.nn.RMSNorm),
        {"x": _ROWS},
        {"normalized_shape": 4, **_PARAMETERS, "weight_offset": 0.0, "round_to": None, "dtype": None},
    ),
    (_through(nd.nn.RMSNorm), {"x": _ROWS}, {"normalized_shape": (3, 4), "weight_attr": False}),
    (_through(nd.nn.LayerNorm), {"x": _ROWS}, {"normalized_shape": 4, **_PARAMETERS, "bias": True, "dtype": None}),
    (_through(nd.nn.GroupNorm), {"x": _IMAGES}, {"num_groups": 2, "num_channels": 4, **_GROUPS, "activation": None}),
    (_through(nd.nn.InstanceNorm), {"x": _IMAGES}, {"num_features": 4, "momentum": 0.9, **_GROUPS, **_PARAMETERS}),
    (_through(nd.nn.BatchNorm), {"x": _IMAGES}, _BATCH_LAYER | _PARAMETERS),
    (_through(nd.nn.SyncBatchNorm), {"x": _IMAGES}, {"num_features": 4, "weight_attr": None, "group": None}),
    (nd.nn.convert_sync_batchnorm, {}, {"model": paddle.nn.Identity(), "group": None}),
]


def _good(shape, dtype="float32"):
    return tensor(np.abs(normal(*shape)) + 0.5, dtype, trainable=True)


def _after(method):
    def make(shape):
        result = _good(shape)
        getattr(result, method)()
        return result

    return make


def _lazy(shape):
    with paddle.LazyGuard():
        return paddle.nn.Layer().create_parameter(list(shape))


TENSORS = {
    **{dtype: lambda shape, dtype=dtype: _good(shape, dtype) for dtype in FLOATS},
    **{dtype: lambda shape, dtype=dtype: paddle.ones(shape).astype(dtype) for dtype in OTHER_DTYPES},
    "frozen": lambda shape: _good(shape).detach(),
    "zeros": lambda shape: tensor(np.zeros(shape), trainable=True),
    "NaN": lambda shape: tensor(np.full(shape, np.nan), trainable=True),
    "unallocated": _after("_clear_data"),
    "without a pointer": _after("_clear_dataptr"),
    "cleared": _after("_clear"),
    "never set": lambda shape: paddle.base.core.eager.Tensor(),
    "lazy": _lazy,
    "sparse": lambda shape: _good(shape).to_sparse_coo(1),
    "compressed": lambda shape: _good((3, 4)).to_sparse_csr(),
    "0-d": lambda shape: _good(()),
    "one element": lambda shape: _good((1,) * len(shape)),
    "flat": lambda shape: _good((math.prod(shape),)),
    "rank 9": lambda shape: _good((1,) * (9 - len(shape)) + shape),
    "no first axis": lambda shape: _good((0, *shape[1:])),
    "no last axis": lambda shape: _good((*shape[:-1], 0)),
    "too wide": lambda shape: _good((*shape[:-1], shape[-1] + 1)),
    "expanded": lambda shape: _good((1,)).as_strided(shape, [0] * len(shape)),
    "reversed": lambda shape: _good(shape)[::-1],
    "array": np.ones,
    "list": lambda shape: np.ones(shape).tolist(),
    "none": lambda shape: None,
    "number": lambda shape: 1.0,
}
OPTIONS = {
    **{repr(value)[:30]: lambda value=value: value for value in (*NUMBERS, *ODDITIES, *EXACT)},
    "a tensor": lambda: tensor(0.5),
    "a vector": lambda: tensor([1, 0]),
    "an unallocated tensor": lambda: TENSORS["unallocated"]((1,)),
}


def _changes(shapes, options, thorough):
    """Bad values alone and in pairs, and each kind of tensor in all places at once."""
    single = [{name: kind} for name in shapes for kind in TENSORS]
    single += [{name: kind} for name in options for kind in OPTIONS]
    single += [{first: second} for first, second in itertools.permutations(shapes, 2)]  # one tensor as both
    extremes = [{name: repr(value)} for name in ("epsilon", "scale") if name in options for value in EXTREMES]
    draw = random.Random(0)
    return [
        *(single if thorough else single[::5]),
        *(dict.fromkeys(shapes, kind) for kind in TENSORS),
        *(dict.fromkeys(list(shapes)[:1], kind) | it for kind in (*FLOATS, "zeros") for it in extremes),
        *(draw.choice(single) | draw.choice(single) for _ in range(1000 if thorough else 10)),
    ]


def _arguments(shapes, options, change):
    arguments = {name: TENSORS.get(change.get(name), _good)(shape) for name, shape in shapes.items()}
    arguments |= {name: arguments[kind] for name, kind in change.items() if kind in shapes}
    return arguments | {name: OPTIONS[change[name]]() if name in change else options[name] for name in options}


def _names_the_cause(message, arguments, changed):
    """Where two shapes clash, the message may name the tensor on either side. Otherwise it must name what changed."""
    clashes = re.search("to fit|channels of x|does not broadcast|must end in the axes", message)
    tensors = {name for name, value in arguments.items() if isinstance(value, paddle.Tensor)}
    suspects = changed | tensors if clashes else changed
    return bool(suspects.intersection(re.findall(r"\w+", message)))


def _complaint(function, arguments, changed):
    try:
        result = function(**arguments)
    except REFUSALS as error:
        # Paddle's own errors begin with their kind in brackets.
        if str(error).lstrip().startswith("("):
            return repr(error)
        return None if _names_the_cause(str(error), arguments, changed) else f"no bad argument is named in {error!r}"
    except Exception as error:
        return repr(error)
    results = [it for it in (result if isinstance(result, tuple) else [result]) if isinstance(it, paddle.Tensor)]
    try:
        for output in results:
            output.numpy()
        if in_graph := [output for output in results if not output.stop_gradient]:
            paddle.autograd.backward(in_graph, [output.detach() for output in in_graph])
    except Exception as error:
        return f"after the call, {error!r}"
    return None


def fuzz(thorough):
    """What went wrong. Each call is printed first, so that the last line names the cause of a crash."""
    nd.configure(strict=True)  # no bad argument may be blamed on a kernel
    warnings.simplefilter("ignore")
    complaints = []
    for function, shapes, options in CALLS:
        function(**_arguments(shapes, options, {}))
        for change in _changes(shapes, options, thorough):
            print(label := f"{function.__name__} with {change}", flush=True)
            if complaint := _complaint(function, _arguments(shapes, options, change), set(change)):
                complaints.append(f"{label}: {complaint[:200]}")
    return complaints
