"""A plugin as its author would have written it for 0.1.0, with a kernel for each op and a use of each feature."""

import numpy as np
import paddle

import normdispatch as nd
from normdispatch import kit

LOWEST = {"float32": float(np.finfo("float32").min), "float64": float(np.finfo("float64").min)}
WIDEST_ROW = 4096


def dtype_of(tensor):
    return str(tensor.dtype).removeprefix("paddle.")


def read(tensor, default=None):
    if tensor is None:
        return default
    values = tensor.numpy()
    if dtype_of(tensor) == "bfloat16":
        values = (values.astype("uint32") << 16).view("float32")
    return values.astype("float64")


def write(values, dtype):
    """Round to nearest in NumPy, because Paddle 3.0's casts to half types truncate."""
    if dtype != "bfloat16":
        return paddle.to_tensor(np.array(values, dtype), place="cpu")
    bits = np.array(values, "float32").view("uint32")
    return paddle.to_tensor(((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("uint16"), place="cpu")


def like(tensor, values):
    return None if tensor is None else write(values, dtype_of(tensor))


def rounded(values, dtype):
    return values if dtype is None else read(write(values, dtype))


def sum_to(values, shape):
    return values.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def sum_rows(values):
    return values.reshape(-1, values.shape[-1]).sum(0)


def inverse_rms(values, epsilon):
    return 1 / np.sqrt((values * values).mean(-1, keepdims=True) + epsilon)


def rms_norm(x, weight, epsilon, *, bias=None, residual=None, weight_offset=0.0, round_to=None, out_dtype=None):
    total = x
    if residual is not None:
        total = write(read(x) + read(residual), "float64" if dtype_of(residual) == "float64" else dtype_of(x))
    normalised = rounded(read(total) * inverse_rms(read(total), epsilon), round_to)
    y = write(normalised * (read(weight, 1) + weight_offset) + read(bias, 0), out_dtype or dtype_of(x))
    return y if residual is None else (y, total)


def rms_norm_input_gradient(grad, x, factor, inverse):
    normalised, scaled = x * inverse, grad * factor
    return (scaled - normalised * (scaled * normalised).mean(-1, keepdims=True)) * inverse


def rms_norm_backward(
    grad, x, weight, epsilon, *, bias=None, total_grad=None, weight_offset=0.0, round_to=None, out_dtype=None
):
    inverse = inverse_rms(read(x), epsilon)
    dx = rms_norm_input_gradient(read(grad), read(x), read(weight, 1) + weight_offset, inverse) + read(total_grad, 0)
    gradients = like(x, dx), like(weight, sum_rows(read(grad) * rounded(read(x) * inverse, round_to)))
    return gradients if bias is None else (*gradients, like(bias, sum_rows(read(grad))))


def is_additive(mask):
    return mask is not None and "float" in dtype_of(mask)


def kept(shape, mask, padding_mask, causal):
    *_, queries, keys = shape
    keep = np.ones(shape, bool)
    if mask is not None and not is_additive(mask):
        keep &= read(mask) != 0
    if padding_mask is not None:
        keep &= read(padding_mask).reshape(-1, *[1] * (len(shape) - 2), keys) != 0
    return keep & np.tri(queries, keys, keys - queries, bool) if causal else keep


def mask_add(scores, mask, *, padding_mask=None, causal=False, mask_grad=False):
    lowest = LOWEST[dtype_of(scores)]
    total = np.maximum(read(scores) + (read(mask) if is_additive(mask) else 0), lowest)
    return like(scores, np.where(kept(total.shape, mask, padding_mask, causal), total, lowest))


def mask_add_backward(grad, mask, *, padding_mask=None, causal=False, mask_grad=False):
    dscores = np.where(kept(tuple(grad.shape), mask, padding_mask, causal), read(grad), 0)
    return like(grad, dscores), like(mask, sum_to(dscores, mask.shape)) if mask_grad else None


def masked_softmax(scores, mask, scale, *, padding_mask=None, causal=False, mask_grad=False):
    dtype = "float64" if mask is not None and dtype_of(mask) == "float64" else dtype_of(scores)
    logits = rounded(read(scores) * rounded(scale, dtype), dtype)
    logits = rounded(logits + read(mask), dtype) if is_additive(mask) else logits
    hidden = ~kept(logits.shape, mask, padding_mask, causal) | (logits == -np.inf)
    logits = np.where(hidden, -np.inf, logits)
    powers = np.where(hidden, 0, np.exp(logits - logits.max(-1, keepdims=True)))
    return like(scores, np.where(hidden, 0, powers / powers.sum(-1, keepdims=True)))


def masked_softmax_backward(grad, y, scale, *, mask=None, causal=False, mask_grad=False):
    weights = read(y)
    products = np.where(weights == 0, 0, read(grad) * weights)
    dlogits = np.where(weights == 0, 0, products - weights * products.sum(-1, keepdims=True))
    return like(y, dlogits * scale), like(mask, sum_to(dlogits, mask.shape)) if mask_grad else None


def matmul(a, b, transpose_b):
    return like(a, read(a) @ (read(b).swapaxes(-1, -2) if transpose_b else read(b)))


def matmul_backward(grad, a, b, transpose_b):
    db = read(a).swapaxes(-1, -2) @ read(grad)
    return matmul(grad, b, not transpose_b), like(b, db.swapaxes(-1, -2) if transpose_b else db)


def masked_mean(values, mask):
    keep = np.broadcast_to(read(mask) != 0, values.shape)
    return like(values, read(values)[keep].sum() / max(keep.sum(), 1))


def masked_mean_backward(grad, mask, shape):
    keep = np.broadcast_to(read(mask) != 0, shape)
    return like(grad, np.where(keep, read(grad) / max(keep.sum(), 1), 0))


def by_channel(x, channels_last):
    return read(x) if channels_last else np.moveaxis(read(x), 1, -1)


def like_batch(x, values, channels_last):
    return like(x, np.ascontiguousarray(values if channels_last else np.moveaxis(values, -1, 1)))


def standardised(x, mean, variance, epsilon, channels_last):
    return (by_channel(x, channels_last) - read(mean)) / np.sqrt(read(variance) + epsilon)


def moments(x, *, channels_last=False):
    values = by_channel(x, channels_last)
    channels = np.ascontiguousarray(values.reshape(-1, values.shape[-1]).T)
    return like(x, channels.mean(1)), like(x, channels.var(1))


def normalise(x, mean, variance, weight, bias, epsilon, *, channels_last=False):
    n = standardised(x, mean, variance, epsilon, channels_last)
    return like_batch(x, n * read(weight, 1) + read(bias, 0), channels_last)


def sums(x, grad, mean, variance, epsilon, *, channels_last=False):
    n, grads = standardised(x, mean, variance, epsilon, channels_last), by_channel(grad, channels_last)
    return like(x, sum_rows(grads * n)), like(x, sum_rows(grads))


def input_gradient(x, grad, mean, variance, weight, dweight, dbias, epsilon, count, *, channels_last=False):
    n = standardised(x, mean, variance, epsilon, channels_last)
    centred = by_channel(grad, channels_last) - (read(dbias, 0) + n * read(dweight, 0)) / count
    return like_batch(x, read(weight, 1) * centred / np.sqrt(read(variance) + epsilon), channels_last)


def running(running_mean, running_var, mean, variance, momentum):
    pairs = (running_mean, mean), (running_var, variance)
    return tuple(like(old, read(old) * momentum + read(new) * (1 - momentum)) for old, new in pairs)


def training(x, weight, bias, epsilon, **layout):
    mean, variance = moments(x, **layout)
    return normalise(x, mean, variance, weight, bias, epsilon, **layout), mean, variance


def training_backward(grad, x, mean, variance, weight, epsilon, **layout):
    totals = sums(x, grad, mean, variance, epsilon, **layout)
    count = int(np.prod(x.shape)) // mean.shape[0]
    return input_gradient(x, grad, mean, variance, weight, *totals, epsilon, count, **layout), *totals


def prepare_rms_norm(call):
    allocate, epsilon = kit.allocator(call, call.outputs["y"]), call.options["epsilon"]

    def forward(x, weight, _epsilon):
        y, inverse = allocate(), inverse_rms(read(x), epsilon)
        y.set_value(like(x, read(x) * inverse * read(weight)))
        return y, write(inverse, "float64")

    return forward


def prepare_rms_norm_backward(call):
    needs_dx, needs_dweight = (kit.gradient_spec(call, name) is not None for name in ("x", "weight"))

    def backward(grad, x, weight, _epsilon, *, state):
        dx = like(x, rms_norm_input_gradient(read(grad), read(x), read(weight), read(state)))
        dweight = like(weight, sum_rows(read(grad) * read(x) * read(state)))
        return dx if needs_dx else None, dweight if needs_dweight else None

    return backward


def takes_narrow_rows(call):
    return nd.Refusal("the rows are too wide") if call.inputs["x"].shape[-1] > WIDEST_ROW else None


def differentiable_rms_norm(x, weight, epsilon):
    wide = x.astype("float64")
    return (wide * paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + epsilon) * weight.astype("float64")).astype(
        x.dtype
    )


MASKS = "causal mask_grad mixed_dtypes no_mask padding_mask select_mask"
AFFINE = "channels_last mixed_dtypes no_bias no_weight"
KERNELS = [
    ("rms_norm", rms_norm, rms_norm_backward, "bias mixed_dtypes no_weight out_dtype residual round_to weight_offset"),
    ("mask_add", mask_add, mask_add_backward, MASKS),
    ("masked_softmax", masked_softmax, masked_softmax_backward, MASKS),
    ("attention.matmul", matmul, matmul_backward, ""),
    ("masked_mean", masked_mean, masked_mean_backward, "broadcast_mask"),
    ("batch_norm.moments", moments, None, "channels_last"),
    ("batch_norm.normalise", normalise, None, AFFINE),
    ("batch_norm.sums", sums, None, "channels_last mixed_dtypes"),
    ("batch_norm.input_gradient", input_gradient, None, "channels_last global_stats mixed_dtypes no_weight"),
    ("batch_norm.running", running, None, "mixed_dtypes"),
    ("batch_norm.training", training, training_backward, AFFINE),
]


@nd.hookimpl
def normdispatch_kernels():
    common = {"devices": ["cpu"], "dtypes": ["float32"], "contract": 1, "tested_on": "x86-64 CPUs"}
    for op, forward, backward, features in KERNELS:
        yield nd.Kernel(
            op,
            backend="old",
            forward=np.errstate(all="ignore")(forward),
            backward=backward and np.errstate(all="ignore")(backward),
            features=features.split(),
            **common,
        )
    yield nd.Kernel(
        "rms_norm",
        backend="old_prepared",
        forward=prepare_rms_norm,
        backward=prepare_rms_norm_backward,
        features=["prepare", "state"],
        supports=takes_narrow_rows,
        priority=110,
        **common,
    )
    yield nd.Kernel(
        "rms_norm",
        backend="old_differentiable",
        forward=differentiable_rms_norm,
        differentiable=True,
        priority=90,
        **common,
    )
    yield nd.Unavailable("old_absent", "it has no driver")
