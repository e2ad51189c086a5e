import numpy as np
import pytest

import normdispatch as nd
from normdispatch.ops.case import Expected, MismatchError, measure_error
from normdispatch.testing.run import CaseRun, run_case
from normdispatch.testing.suites import CASES, SUITES
from support.attention import EXTRA_STEPS


# On the CPU, `host` differs from `composed` only by its copies, which one dtype shows.
@pytest.mark.parametrize(
    ("backend", "name"),
    [
        pytest.param(backend, name, marks=[pytest.mark.large] * (backend == "host" and case.dtype != "bfloat16"))
        for backend in ("composed", "host")
        for name, case in CASES.items()
    ],
)
def test_case(backend, name):
    case = CASES[name]
    with nd.use_backends(backend):
        run_case(case)
    stats = nd.stats()
    assert {served for op, served in stats.calls if op not in EXTRA_STEPS} == {backend}
    assert set(stats.calls.values()) == ({1, 2} if case.op == "attention" else {1})  # It has two products.
    if case.op == "attention":  # A step before the first trainable input has no backward.
        assert {served for op, served in stats.backward_calls if op not in EXTRA_STEPS} <= {backend}
    elif case.op != "batch_norm":  # whose backward is made of further steps
        assert stats.backward_calls == (stats.calls if case.trainable else {})


@pytest.mark.parametrize("op", SUITES)
def test_no_two_cases_share_a_name_and_the_report_names_real_ones(op):
    cases = SUITES[op].cases
    assert len(cases) == sum(case.op == op for case in CASES.values())
    assert set(SUITES[op].in_report) <= {case.name for case in cases}


def test_an_unaligned_case_is_unaligned():
    inputs = CaseRun(CASES["rms_norm/unaligned-float16"]).inputs
    assert [tensor.data_ptr() % 16 for tensor in inputs.values()] == [2, 2]


def test_the_error_is_relative_to_the_scale():
    expected = Expected(np.array([1.0, 0.0]), np.array([4.0, 0.0]), "float32")
    assert measure_error("y", np.array([1 + 4e-6, 0]), expected) == pytest.approx(1e-6)
    for wrong in ([1 + 1e-5, 0], [1, 1e-40], [np.nan, 0], [np.inf, 0]):
        with pytest.raises(MismatchError):
            measure_error("y", np.array(wrong), expected)
