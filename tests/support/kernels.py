"""RMSNorm kernels as a plugin's author would write them, sound and broken."""

import paddle


def forward(x, weight, epsilon):
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * weight


def backward(grad, x, weight, epsilon):
    inverse = paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon)
    normalised, scaled = x * inverse, grad * weight
    dx = (scaled - normalised * (scaled * normalised).mean(-1, keepdim=True)) * inverse
    return dx, (grad * normalised).reshape([-1, x.shape[-1]]).sum(0)


def _raises(good):
    raise RuntimeError("launch failed")


def _unallocated(good):
    good._clear_data()
    return good


def _cleared(good):
    good._clear()
    return good


def _last_row_zero(good):
    good[-1] = 0
    return good


# Each turns a right tensor into a fault, and has the words that the recorded reason must contain.
STRUCTURAL_FAULTS = {
    "raises": (_raises, "RuntimeError: launch failed"),
    "unallocated": (_unallocated, "unallocated"),
    "cleared": (_cleared, "unallocated"),
    "none": (lambda good: None, "not a tensor"),
    "array": (lambda good: good.numpy(), "not a tensor"),
    "shape": (lambda good: good.unsqueeze(0), "shape"),
    "dtype": (lambda good: good.astype("float64"), "float64"),
    "sparse": (lambda good: good.to_sparse_coo(1), "not dense"),
}
FAULTS = {
    **STRUCTURAL_FAULTS,
    "zeros": (paddle.zeros_like, "zeros"),
    "nan": (lambda good: good * float("nan"), "wrong values"),
    "one_percent_off": (lambda good: good * 1.01, "wrong values"),
    "last_row": (_last_row_zero, "wrong values"),
}
