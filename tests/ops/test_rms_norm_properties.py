import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

import normdispatch as nd
from normdispatch.dtypes import round_values
from normdispatch.ops.rms_norm import reference
from support.properties import STRATEGIES, seeded
from support.tensors import normal, tensor


@seeded
@given(
    case=STRATEGIES["rms_norm"],
    exponents=st.lists(st.integers(-45, 38), min_size=5, max_size=5),
    special=st.floats(width=32),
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


@pytest.mark.parametrize("centred", [False, True])
def test_the_reference_gradients_match_finite_differences(centred):
    h, factor, grad, step = normal(3, 5), normal(5, seed=1), normal(3, 5, seed=2), 1e-6

    def rows(h, factor):
        arrays = {"h": h, "weight": factor, "grad": grad}
        return reference.Rows(lambda name, block: arrays.get(name), [None], {"epsilon": 0.1}, centred)

    def slope(dh=0.0, dfactor=0.0):
        up, down = (rows(h + s * dh, factor + s * dfactor).y(None).value for s in (step, -step))
        return (grad * (up - down)).sum() / (2 * step)

    dx, dweight = rows(h, factor).dx(None).value, rows(h, factor).dweight_terms(None).value.sum(0)
    np.testing.assert_allclose(dx.ravel(), [slope(dh=unit.reshape(3, 5)) for unit in np.eye(15)], atol=1e-8)
    np.testing.assert_allclose(dweight, [slope(dfactor=unit) for unit in np.eye(5)], atol=1e-8)


def test_the_reference_rounds_to_bfloat16_as_the_format_does():
    exact = (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
    ties = (exact[:-1] + exact[1:]) / 2
    even = np.where(np.arange(len(ties)) % 2, exact[1:], exact[:-1])
    assert (round_values(exact, "bfloat16") == exact).all()
    assert (round_values(-ties, "bfloat16") == -even).all()
    assert (round_values(np.nextafter(ties, np.inf), "bfloat16") == exact[1:]).all()
