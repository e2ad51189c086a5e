"""Kernels with one planted fault each, for `check` to find. As a plugin, this module adds the backend `fatal`."""

import ctypes
import threading

import numpy as np
import paddle

import normdispatch as nd
from normdispatch.dispatch.op import OPS


def sound(op, **fields):
    """The fields of a kernel that is right. It declares no feature, but would honour any."""
    return {"op": op, "forward": OPS[op].fallbacks.function, "backward": OPS[op].fallbacks.composed_backward, **fields}


def faulty(op, fault, phase="forward", **fields):
    """A sound kernel, but for `fault(sound function, *arguments, **keywords)` in one phase."""
    fields = sound(op, **fields)
    right = fields[phase]
    return {**fields, phase: lambda *arguments, **keywords: fault(right, *arguments, **keywords)}


def spoils(index, change):
    """A fault that changes one of several results."""

    def fault(right, *arguments, **keywords):
        results = list(right(*arguments, **keywords))
        results[index] = change(results[index])
        return tuple(results)

    return fault


def overwrites(index, share):
    """A fault that returns the right result, and then changes the value this share of the way through an argument."""

    def fault(right, *arguments, **keywords):
        result, tensor = right(*arguments, **keywords), arguments[index]
        values = (ctypes.c_float * int(np.prod(tensor.shape))).from_address(tensor.data_ptr())
        values[int(share * (len(values) - 1))] += 1
        return result

    return fault


def only_when(condition):
    """A fault that is slightly wrong in the calls that meet the condition."""

    def prepare(call):
        right = OPS["rms_norm"].fallbacks.function
        return (lambda *arguments: right(*arguments) * 1.0001) if condition(call) else right

    return {"op": "rms_norm", "forward": prepare, "features": ["prepare"]}


def one_nan(tensor):
    values = tensor.numpy().copy()
    values.flat[values.size // 2] = np.nan
    return paddle.to_tensor(values)


def zeroes(tensor):
    return None if tensor is None else paddle.zeros_like(tensor)


def _drops(keyword):
    def fault(right, *arguments, **keywords):
        keywords.pop(keyword, None)
        return right(*arguments, **keywords)

    return fault


def _dereferences(index):
    def fault(right, *arguments, **keywords):
        arguments[index].data_ptr()
        return right(*arguments, **keywords)

    return fault


def _reads_all_as_float32(right, *arguments, **keywords):
    def misread(value):
        if not isinstance(value, paddle.Tensor) or value.dtype == paddle.float32:
            return value
        memory = np.resize(value.numpy().reshape(-1).view(np.uint8), 4 * int(np.prod(value.shape)))
        return paddle.to_tensor(memory.view(np.float32).reshape(value.shape))

    return right(*map(misread, arguments), **{name: misread(value) for name, value in keywords.items()})


def _normalises_without_the_residual(right, x, *arguments, residual=None):
    y = right(x, *arguments)
    return y if residual is None else (y, x + residual)


def _adds_any_mask(right, scores, mask, *options):
    return right(scores, mask.astype(scores.dtype), *options)


def _in_order(mask, shape):
    return paddle.to_tensor(np.resize(mask.numpy(), shape))


def _reads_the_mask_in_order(right, values, mask):
    return right(values, _in_order(mask, values.shape))


def _forgets_dbias(right, *arguments, **keywords):
    dx, dweight, *dbias = right(*arguments, **keywords)
    return dx, dweight, *map(zeroes, dbias)


def _reads_channels_first(right, *arguments, channels_last=False):
    """It has the number of channels right, so that every shape fits."""
    shape = arguments[0].shape
    if not channels_last:
        return right(*arguments)

    def misread(value):
        is_like_x = isinstance(value, paddle.Tensor) and value.shape == shape
        return value.reshape([shape[0], shape[-1], -1]) if is_like_x else value

    result = right(*map(misread, arguments))
    return result if isinstance(result, tuple) else result.reshape(shape)


def _trains_channels_first(right, x, *arguments, channels_last=False):
    y, *statistics = right(x.reshape([x.shape[0], x.shape[-1], -1]) if channels_last else x, *arguments)
    return y.reshape(x.shape), *statistics


def _reads_key_heads_in_turn(right, query, key, value, scale):
    return right(query, *(it.tile([1, 1, query.shape[2] // key.shape[2], 1]) for it in (key, value)), scale)


def _reads_a_key_for_each_query(right, query, key, value, scale):
    return right(query, *(it[:, : query.shape[1]].clone() for it in (key, value)), scale)


def _adds_attentions_mask(right, *arguments, mask):
    return right(*arguments, mask=mask.astype("float32"))


def _ignores_strides(right, query, key, value, scale):
    return right(query, *(it.as_strided(it.shape, query.strides) for it in (key, value)), scale)


_ATTENTION_KEYWORDS = "mask", "padding_mask", "causal", "window", "softcap", "sinks", "startend_row_indices", "dropout"
_MASK_FAULTS = {
    "no_mask": (_dereferences(1), "forward"),
    "select_mask": (_adds_any_mask, "forward"),
    "mixed_dtypes": (_reads_all_as_float32, "forward"),
    "padding_mask": (_drops("padding_mask"), "forward"),
    "causal": (_drops("causal"), "forward"),
    "mask_grad": (spoils(1, zeroes), "backward"),
}
_CHANNELS_LAST = {"channels_last": (_reads_channels_first, "forward")}
_MIXED_DTYPES = {"mixed_dtypes": (_reads_all_as_float32, "forward")}
_PARAMETERS = {**_MIXED_DTYPES, "no_weight": (_dereferences(1), "forward"), "no_bias": (_dereferences(2), "forward")}

# By op and feature, the fault of a kernel whose author forgot that feature, and its phase.
IGNORED_FEATURES = {
    "rms_norm": {
        **{name: (_drops(name), "forward") for name in ("bias", "gate", "weight_offset", "round_to", "out_dtype")},
        **_MIXED_DTYPES,
        "residual": (_normalises_without_the_residual, "forward"),
        "no_weight": (_dereferences(1), "forward"),
    },
    "layer_norm": {
        **{name: (_drops(name), "forward") for name in ("weight_offset", "out_dtype")},
        **_PARAMETERS,
        "residual": (_normalises_without_the_residual, "forward"),
    },
    "group_norm": {**_PARAMETERS, **_CHANNELS_LAST, "activation": (_drops("activation"), "forward")},
    "mask_add": _MASK_FAULTS,
    "masked_softmax": _MASK_FAULTS,
    "attention": {
        **{name: (_drops(name), "forward") for name in _ATTENTION_KEYWORDS},
        **_MIXED_DTYPES,
        "grouped_heads": (_reads_key_heads_in_turn, "forward"),
        "unequal_lengths": (_reads_a_key_for_each_query, "forward"),
        "value_dim": (lambda right, query, key, value, scale: right(query, key, key, scale), "forward"),
        "select_mask": (_adds_attentions_mask, "forward"),
        "mask_grad": (spoils(3, zeroes), "backward"),
        "seed": (lambda right, *args, seed, dropout: right(*args, seed=seed + 1, dropout=dropout), "forward"),
        "strided": (_ignores_strides, "forward"),
    },
    "attention.matmul": {},
    "masked_mean": {"broadcast_mask": (_reads_the_mask_in_order, "forward")},
    "batch_norm.moments": _CHANNELS_LAST,
    "batch_norm.normalise": {
        **_CHANNELS_LAST,
        **_MIXED_DTYPES,
        "no_weight": (_dereferences(3), "forward"),
        "no_bias": (_dereferences(4), "forward"),
    },
    "batch_norm.sums": {**_CHANNELS_LAST, **_MIXED_DTYPES},
    "batch_norm.input_gradient": {
        **_CHANNELS_LAST,
        **_MIXED_DTYPES,
        "no_weight": (_dereferences(4), "forward"),
        "global_stats": (_dereferences(5), "forward"),
    },
    "batch_norm.running": _MIXED_DTYPES,
    "batch_norm.training": {"channels_last": (_trains_channels_first, "forward"), **_PARAMETERS},
}

# (op, feature, fault) for a feature that the forward honours and the backward forgets.
IGNORED_IN_BACKWARD = [
    ("rms_norm", "weight_offset", _drops("weight_offset")),
    ("rms_norm", "round_to", _drops("round_to")),
    ("rms_norm", "residual", _drops("total_grad")),
    ("rms_norm", "bias", _forgets_dbias),
    ("layer_norm", "residual", _drops("total_grad")),
    ("layer_norm", "weight_offset", _drops("weight_offset")),
    ("group_norm", "activation", _drops("activation")),
    *(("attention", name, _drops(name)) for name in ("causal", "window", "softcap", "dropout", "padding_mask")),
    ("mask_add", "causal", _drops("causal")),
    ("mask_add", "padding_mask", _drops("padding_mask")),
    ("masked_mean", "broadcast_mask", lambda right, grad, mask, shape: right(grad, _in_order(mask, shape), shape)),
]


def _crashes(right, x, weight, epsilon):
    return ctypes.string_at(0) if x.shape == [5, 7] else right(x, weight, epsilon)


def _hangs(right, values, mask):
    return threading.Event().wait() if values.shape == [2, 37, 1] else right(values, mask)


@nd.hookimpl
def normdispatch_kernels():
    for fields in (
        faulty("rms_norm", _crashes),
        faulty("masked_mean", _hangs),
        faulty("mask_add", _drops("causal"), features=["causal"]),
        sound("masked_softmax"),
    ):
        yield nd.Kernel(**fields, backend="fatal", devices=["cpu"], dtypes=["float32"])
