import numpy as np
import paddle

import normdispatch as nd
from normdispatch.dispatch.dtypes import compute_dtype, dtype_name, promote, round_values
from normdispatch.ops.estimates import ColumnSum
from normdispatch.ops.rms_norm import reference
from support.tensors import assert_close, normal, tensor

# The base case of the tests: x = [[3, 4]], a weight of ones, and a gradient of ones.
X = [[3.0, 4.0]]
RMS = np.sqrt(12.5 + 1e-6)
Y = np.array(X) / RMS
DX = (1 - Y * Y.mean()) / RMS


def check_case(case, place=None):
    """Run one of ops.rms_norm.cases.CASES in both directions against the float64 reference."""
    arrays = case.arrays()
    inputs = {name: tensor(a, case.dtypes[name], name not in case.frozen, place) for name, a in arrays.items()}
    rows = {name: array.reshape(-1, case.width) for name, array in arrays.items()}
    epsilon, round_to = case.options.get("epsilon", 1e-6), case.options.get("round_to")
    out_dtype = case.options.get("out_dtype", case.dtypes["x"])
    factor = rows.get("weight", np.ones(1)) + case.options.get("weight_offset", 0.0)
    wide = compute_dtype(out_dtype, *case.dtypes.values())

    def check(result, estimate, dtype, shape, rounded_to=wide):
        assert dtype_name(result.dtype) == dtype
        assert str(result.place) == str(inputs["x"].place)
        assert_close(result, estimate.value.reshape(shape), estimate.scale, rounded_to)

    h, h_dtype = rows["x"], case.dtypes["x"]
    if "residual" in inputs:
        outputs = nd.add_rms_norm(**inputs, **case.options)
        h_dtype = promote(h_dtype, case.dtypes["residual"])
        total = reference.add(h, rows["residual"], h_dtype)
        check(outputs[1], total, h_dtype, case.shape)
        h = total.value
    else:
        outputs = (nd.rms_norm(**inputs, **case.options),)
    y = reference.forward(h, factor, rows.get("bias", np.zeros(1)), epsilon, round_to)
    check(outputs[0], y, out_dtype, case.shape, round_to or wide)

    if all(t.stop_gradient for t in inputs.values()):
        assert all(output.stop_gradient for output in outputs)
        return
    dtypes = [dtype_name(output.dtype) for output in outputs]
    grads = [round_values(normal(*h.shape, seed=seed), dtype) for seed, dtype in enumerate(dtypes, 1)]
    incoming = [tensor(g.reshape(case.shape), dtype, place=place) for g, dtype in zip(grads, dtypes, strict=True)]
    paddle.autograd.backward(list(outputs), incoming)

    dx = reference.input_gradient(grads[0], h, factor, grads[1] if len(grads) > 1 else np.zeros(1), epsilon)
    dweight, dbias = ColumnSum(case.width), ColumnSum(case.width)
    reference.add_weight_gradient(dweight, grads[0], h * reference.inverse_rms(h, epsilon), round_to)
    dbias.add(grads[0])
    expected = {"x": dx, "residual": dx, "weight": dweight.estimate(), "bias": dbias.estimate()}
    for name, t in inputs.items():
        if name in case.frozen:
            assert t.grad is None
        else:
            rounded_to = round_to if name == "weight" and round_to else wide
            check(t.grad, expected[name], case.dtypes[name], arrays[name].shape, rounded_to)
