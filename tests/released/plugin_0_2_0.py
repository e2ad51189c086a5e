"""A plugin as its author would have written it for 0.2.0, with the ops and the features that were new there."""

import numpy as np

import normdispatch as nd
from released.plugin import (
    dtype_of,
    inverse_rms,
    is_additive,
    kept,
    like,
    read,
    rms_norm_input_gradient,
    sum_rows,
    sum_to,
    write,
)


def silu(x):
    return x / (1 + np.exp(-x))


def silu_slope(x):
    sigmoid = 1 / (1 + np.exp(-x))
    return sigmoid * (1 + x * (1 - sigmoid))


def gated_rms_norm(x, weight, epsilon, *, gate):
    return like(x, read(x) * inverse_rms(read(x), epsilon) * read(weight) * silu(read(gate)))


def gated_rms_norm_backward(grad, x, weight, epsilon, *, gate):
    inverse, gated = inverse_rms(read(x), epsilon), read(grad) * silu(read(gate))
    dx = rms_norm_input_gradient(gated, read(x), read(weight), inverse)
    dgate = read(grad) * read(x) * inverse * read(weight) * silu_slope(read(gate))
    return like(x, dx), like(weight, sum_rows(gated * read(x) * inverse)), like(gate, dgate)


def needs_a_gate(call):
    return None if "gate" in call.features else nd.Refusal("it needs a gate")


def centred(values):
    return values - values.mean(-1, keepdims=True)


def standardised(values, epsilon):
    return centred(values) * inverse_rms(centred(values), epsilon)


def standardised_gradient(grad, values, epsilon):
    return centred(rms_norm_input_gradient(grad, centred(values), 1, inverse_rms(centred(values), epsilon)))


def layer_norm(x, weight, bias, epsilon, *, residual=None, weight_offset=0.0, out_dtype=None):
    total = x
    if residual is not None:
        total = write(read(x) + read(residual), "float64" if dtype_of(residual) == "float64" else dtype_of(x))
    y = standardised(read(total), epsilon) * (read(weight, 1) + weight_offset) + read(bias, 0)
    y = write(y, out_dtype or dtype_of(x))
    return y if residual is None else (y, total)


def layer_norm_backward(grad, x, weight, bias, epsilon, *, total_grad=None, weight_offset=0.0, out_dtype=None):
    dx = standardised_gradient(read(grad) * (read(weight, 1) + weight_offset), read(x), epsilon) + read(total_grad, 0)
    dweight = sum_rows(read(grad) * standardised(read(x), epsilon))
    return like(x, dx), like(weight, dweight), like(bias, sum_rows(read(grad)))


def channels_first(x, channels_last):
    values = np.moveaxis(read(x), -1, 1) if channels_last else read(x)
    return values.reshape(*values.shape[:2], -1)


def like_images(x, values, channels_last):
    return like(x, np.ascontiguousarray(values.swapaxes(1, 2) if channels_last else values).reshape(x.shape))


def by_group(function, num_groups, epsilon, *arrays):
    return function(*(it.reshape(len(it), num_groups, -1) for it in arrays), epsilon).reshape(arrays[0].shape)


def column(parameter, default):
    return np.reshape(read(parameter, default), (-1, 1))


def group_norm(x, weight, bias, num_groups, epsilon, *, channels_last=False, activation=None):
    n = by_group(standardised, num_groups, epsilon, channels_first(x, channels_last))
    y = n * column(weight, 1) + column(bias, 0)
    return like_images(x, silu(y) if activation == "silu" else y, channels_last)


def group_norm_backward(grad, x, weight, bias, num_groups, epsilon, *, channels_last=False, activation=None):
    values, grads = channels_first(x, channels_last), channels_first(grad, channels_last)
    n = by_group(standardised, num_groups, epsilon, values)
    if activation == "silu":
        grads = grads * silu_slope(n * column(weight, 1) + column(bias, 0))
    dx = by_group(standardised_gradient, num_groups, epsilon, grads * column(weight, 1), values)
    return like_images(x, dx, channels_last), like(weight, (grads * n).sum((0, 2))), like(bias, grads.sum((0, 2)))


def survivors(shape, seed, dropout):
    u64, u32 = np.uint64, np.uint32
    rows = np.arange(np.prod(shape[:3]), dtype=u64).reshape(*shape[:3], 1)
    z = seed.numpy().astype(u64) + (rows + u64(1)) * u64(0x9E3779B97F4A7C15)
    z = (z ^ z >> u64(30)) * u64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> u64(27)) * u64(0x94D049BB133111EB)
    x = (z ^ z >> u64(31)).astype(u32) + np.arange(shape[3], dtype=u32) * u32(0x61C88647)
    x = (x ^ x >> u32(16)) * u32(0x21F0AAAD)
    x = (x ^ x >> u32(15)) * u32(0x735A2D97)
    return (x ^ x >> u32(15)).astype(u64) >= round(dropout * 2**32)


def hidden_by_ranges(indices, heads, queries, causal):
    bounds = indices.numpy().repeat(heads // indices.shape[1], 1)
    s, q = np.moveaxis(bounds[:, :, None], -1, 0), np.arange(queries)[:, None]
    if len(s) == 1:
        return q >= s[0]
    if len(s) == 2 and not causal:
        return (q >= s[0]) | (q < s[1])
    return ((s[0] <= q) & (q < s[1])) | ((s[-2] <= q) & (q < s[-1]))


class Attention:
    """The steps that both directions share, on arrays of [batch, heads, sequence, dim]."""

    def __init__(
        self,
        query,
        key,
        value,
        scale,
        *,
        mask=None,
        padding_mask=None,
        causal=False,
        mask_grad=False,
        window=None,
        softcap=None,
        sinks=None,
        startend_row_indices=None,
        dropout=0.0,
        seed=None,
    ):
        (batch, queries, heads, _), keys = query.shape, key.shape[1]
        shape, self.query = (batch, heads, queries, keys), read(query).swapaxes(1, 2)
        # The unfilled part of a cache may hold NaN.
        self.key, self.value = (
            np.nan_to_num(read(it)).swapaxes(1, 2).repeat(heads // key.shape[2], 1) for it in (key, value)
        )
        scores = self.query @ self.key.swapaxes(2, 3) * scale
        self.slope = scale * (1 - np.tanh(scores / softcap) ** 2) if softcap else scale
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        keep = kept(shape, mask, padding_mask, causal)
        if window is not None:
            keep &= np.abs(np.arange(queries)[:, None] + keys - queries - np.arange(keys)) < window
        if startend_row_indices is not None:
            keep &= ~hidden_by_ranges(startend_row_indices, heads, queries, causal)
        if is_additive(mask):
            scores = scores + read(mask)
            # A huge mask value swallows the score in float32.
            scores = (
                scores
                if dtype_of(mask) == "float64"
                else np.where(np.abs(scores) > 1e6, scores.astype("float32"), scores)
            )
        sink = np.broadcast_to(np.reshape(read(sinks, -np.inf), (-1, 1, 1)), (*shape[:3], 1))
        logits = np.concatenate([np.where(keep, scores, -np.inf), sink], -1)
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        weights = np.nan_to_num(powers / powers.sum(-1, keepdims=True))
        self.weights, self.sink_weights = weights[..., :-1], weights[..., -1:]
        self.factors = survivors(shape, seed, dropout) / (1 - dropout) if dropout else 1


def attention(query, key, value, scale, **options):
    steps = Attention(query, key, value, scale, **options)
    return like(query, np.ascontiguousarray((steps.weights * steps.factors @ steps.value).swapaxes(1, 2)))


def attention_backward(grad, query, key, value, y, scale, **options):
    def like_operand(tensor, per_head):
        batch, length, heads, dim = tensor.shape
        return like(tensor, np.ascontiguousarray(per_head.reshape(batch, heads, -1, length, dim).sum(2).swapaxes(1, 2)))

    steps, grads = Attention(query, key, value, scale, **options), read(grad).swapaxes(1, 2)
    row_sums = (grads * read(y).swapaxes(1, 2)).sum(-1, keepdims=True)
    dlogits = steps.weights * (grads @ steps.value.swapaxes(2, 3) * steps.factors - row_sums)
    gradients = [
        like_operand(query, dlogits * steps.slope @ steps.key),
        like_operand(key, (dlogits * steps.slope).swapaxes(2, 3) @ steps.query),
        like_operand(value, (steps.weights * steps.factors).swapaxes(2, 3) @ grads),
    ]
    if "mask" in options:
        mask = options["mask"]
        gradients.append(like(mask, sum_to(dlogits, mask.shape)) if options.get("mask_grad") else None)
    if "sinks" in options:
        gradients.append(like(options["sinks"], -(steps.sink_weights * row_sums).sum((0, 2, 3))))
    return tuple(gradients)


AFFINE = "mixed_dtypes no_bias no_weight"
ATTENTION = """causal dropout grouped_heads mask mask_grad mixed_dtypes padding_mask seed select_mask sinks softcap
startend_row_indices strided unequal_lengths value_dim window"""
KERNELS = [
    ("rms_norm", gated_rms_norm, gated_rms_norm_backward, "gate"),
    ("layer_norm", layer_norm, layer_norm_backward, f"{AFFINE} out_dtype residual weight_offset"),
    ("group_norm", group_norm, group_norm_backward, f"{AFFINE} activation channels_last"),
    ("attention", attention, attention_backward, ATTENTION),
]


@nd.hookimpl
def normdispatch_kernels():
    for op, forward, backward, features in KERNELS:
        yield nd.Kernel(
            op,
            backend="newer",
            devices=["cpu"],
            dtypes=["float32"],
            forward=np.errstate(all="ignore")(forward),
            backward=np.errstate(all="ignore")(backward),
            features=features.split(),
            supports=needs_a_gate if op == "rms_norm" else None,
            contract=1,
            name="numpy",
        )


def define_op():
    examples = [{"x": [3, 4], "y": [3, 4]}, {"x": [3, 4], "y": [3, 4], "shift": [3, 4], "doubled": True}]

    @nd.op("newer.product", examples=examples, independent_rows=["x", "y", "shift"])
    def product(x, y, shift=None, *, doubled=False):
        return x * y * (1 + doubled), x + y if shift is None else x + y + shift

    return product


def product(x, y, *, shift=None, doubled=False):
    return like(x, read(x) * read(y) * (1 + doubled)), like(x, read(x) + read(y) + read(shift, 0))


def product_backward(product_grad, sum_grad, x, y, *, shift=None, doubled=False):
    dx, dy = (like(x, read(product_grad) * read(other) * (1 + doubled) + read(sum_grad)) for other in (y, x))
    return (dx, dy) if shift is None else (dx, dy, like(shift, read(sum_grad)))


KERNEL_OF_THE_OP = {
    "op": "newer.product",
    "forward": product,
    "backward": product_backward,
    "features": ["shift", "doubled"],
}
