import numpy as np
import paddle
from hypothesis import given
from hypothesis import strategies as st

import normdispatch as nd
from normdispatch.dtypes import round_values
from normdispatch.ops.estimates import ColumnSum
from normdispatch.ops.rms_norm import reference
from support.properties import rms_norm_cases, seeded
from support.tensors import normal, tensor


@seeded
@given(
    case=rms_norm_cases(), exponents=st.lists(st.integers(-45, 38), min_size=5, max_size=5), special=st.floats(width=32)
)
def test_the_guard_accuses_no_sound_kernel_whatever_the_values(backend, case, exponents, special):
    nd.configure(verify="always", strict=True)
    inputs = {}
    for (name, array), exponent in zip(case.arrays().items(), exponents, strict=False):
        array = array * 10.0**exponent
        array.flat[0] = special if exponent % 2 else 0
        inputs[name] = tensor(array, case.dtypes[name], trainable=True)
    before = nd.stats().backward_calls.get(("rms_norm", backend), 0)
    y = nd.add_rms_norm(**inputs, **case.options)[0] if "residual" in inputs else nd.rms_norm(**inputs, **case.options)
    grad = normal(*case.shape) * 10.0 ** exponents[-1]
    paddle.autograd.backward([y], [tensor(grad, case.options.get("out_dtype", case.dtypes["x"]))])
    assert nd.stats().backward_calls["rms_norm", backend] == before + 1


def test_the_reference_gradients_match_finite_differences():
    h, factor, grad, zero, step = normal(3, 5), normal(5, seed=1), normal(3, 5, seed=2), np.zeros(1), 1e-6

    def forward(h, factor):
        return reference.forward(h * reference.inverse_rms(h, 0.1), factor, zero, None).value

    def slope(dh=0.0, dfactor=0.0):
        up, down = (forward(h + s * dh, factor + s * dfactor) for s in (step, -step))
        return (grad * (up - down)).sum() / (2 * step)

    dweight = ColumnSum(5)
    reference.add_weight_gradient(dweight, grad, h * reference.inverse_rms(h, 0.1), None)
    inverse = reference.inverse_rms(h, 0.1)
    dx = reference.input_gradient(grad * factor, h * inverse, inverse, zero).value
    np.testing.assert_allclose(dx.ravel(), [slope(dh=unit.reshape(3, 5)) for unit in np.eye(15)], atol=1e-8)
    np.testing.assert_allclose(dweight.estimate().value, [slope(dfactor=unit) for unit in np.eye(5)], atol=1e-8)


def test_the_reference_rounds_to_bfloat16_as_the_format_does():
    exact = (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
    ties = (exact[:-1] + exact[1:]) / 2
    even = np.where(np.arange(len(ties)) % 2, exact[1:], exact[:-1])
    assert (round_values(exact, "bfloat16") == exact).all()
    assert (round_values(-ties, "bfloat16") == -even).all()
    assert (round_values(np.nextafter(ties, np.inf), "bfloat16") == exact[1:]).all()
