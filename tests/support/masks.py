import numpy as np

import normdispatch as nd
from normdispatch.dispatch.dtypes import FLOATS, compute_dtype, dtype_name, round_values
from normdispatch.ops.estimates import sum_estimate
from normdispatch.ops.masked_mean import reference as mean_reference
from normdispatch.ops.masks import reference
from support.tensors import assert_close, normal, tensor, values


def addend_and_keep(shape, mask=None, is_additive=False, padding_mask=None, causal=False):
    """The masks, spelt out at the scores' shape."""
    addend, keep = np.zeros(shape), np.ones(shape, bool)
    if mask is not None and is_additive:
        addend += mask
    elif mask is not None:
        keep &= mask != 0
    if padding_mask is not None:
        keep &= np.expand_dims(padding_mask, tuple(range(1, len(shape) - 1))) != 0
    if causal:
        keep &= np.tri(*shape[-2:], shape[-1] - shape[-2], dtype=bool)
    return addend, keep


def _check(result, like, estimate, rounded_to):
    assert (result.dtype, str(result.place)) == (like.dtype, str(like.place))
    assert_close(result, *(np.reshape(part, like.shape) for part in estimate), rounded_to)
    assert (values(result).ravel() == np.ravel(estimate[0]))[np.ravel(estimate[1]) == 0].all()


def check_case(case, place=None):
    """Run one of ops.masks.cases.CASES in both directions against the float64 reference."""
    arrays, dtypes = case.arrays(), case.dtypes
    inputs = {name: tensor(array, dtypes[name], name in case.trainable, place) for name, array in arrays.items()}
    y = getattr(nd, case.op)(**inputs, **case.options)

    wide, scale = compute_dtype(case.dtype, dtypes.get("mask")), case.options.get("scale", 1.0)
    masks = arrays.get("mask"), dtypes.get("mask") in FLOATS, arrays.get("padding_mask"), case.options.get("causal")
    addend, keep = addend_and_keep(case.shape, *masks)
    grad = round_values(normal(*case.shape, seed=1), case.dtype)
    with np.errstate(all="ignore"):
        if case.op == "mask_add":
            expected = reference.mask_add(arrays["scores"], addend, keep, case.dtype)
            dlogits = reference.mask_add_gradient(grad, keep)
        else:
            expected = reference.softmax(reference.logits(arrays["scores"], addend, keep, scale, wide))
            dlogits = reference.logits_gradient(grad, values(y))
    _check(y, inputs["scores"], expected, wide)
    assert np.isfinite(values(y)).all()
    assert y.stop_gradient == (not case.trainable)
    if not case.trainable:
        return

    y.backward(tensor(grad, case.dtype, place=place))
    if "scores" in case.trainable:
        _check(inputs["scores"].grad, inputs["scores"], (dlogits.value * scale, dlogits.scale * abs(scale)), wide)
    if "mask" in case.trainable:
        shape = (1,) * (len(case.shape) - len(case.mask.shape)) + case.mask.shape
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
        dmask = sum_estimate(*(terms.sum(axes) for terms in (*dlogits, dlogits.scale**2)))
        _check(inputs["mask"].grad, inputs["mask"], dmask, wide)
    assert all(given.grad is None for name, given in inputs.items() if name not in case.trainable)


def check_mean_case(case, place=None):
    """Run one of ops.masked_mean.cases.CASES in both directions against the float64 reference."""
    arrays = case.arrays()
    given = tensor(arrays["values"], case.dtype, True, place)
    y = nd.masked_mean(given, tensor(arrays["mask"], case.mask_dtype, place=place))
    y.backward(tensor(3.0, case.dtype, place=place))
    keep = np.broadcast_to(arrays["mask"] != 0, case.shape)
    assert (list(y.shape), dtype_name(y.dtype), str(y.place)) == ([], case.dtype, str(given.place))
    _check(y, y, mean_reference.forward([(arrays["values"].ravel(), keep.ravel())]), None)
    _check(given.grad, given, mean_reference.backward(3.0, keep, keep.sum()), None)
