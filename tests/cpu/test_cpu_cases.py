"""The shared cases of RMSNorm and the masks, on each instruction set that the machine has."""

import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS
from normdispatch.ops.masks import cases as masks
from normdispatch.ops.rms_norm import cases as rms_norm
from normdispatch.testing.run import run_case
from normdispatch.testing.suites import case_name

CASES = [*rms_norm.CASES, *masks.CASES]


def mixes_float64(case):
    dtypes = {dtype for name, dtype in case.dtypes.items() if name != "padding_mask"}
    dtypes |= {case.options.get("round_to"), case.options.get("out_dtype")}
    return "float64" in dtypes and len(dtypes.intersection(FLOATS)) > 1


@pytest.mark.parametrize("case", [case for case in CASES if not mixes_float64(case)], ids=case_name)
def test_case(isa, case):
    run_case(case)


@pytest.mark.parametrize("case", [case for case in CASES if mixes_float64(case)], ids=case_name)
def test_float64_among_other_dtypes_is_refused_with_a_reason(case):
    with pytest.raises(nd.NoKernelError, match="float64 is mixed"):
        run_case(case)
