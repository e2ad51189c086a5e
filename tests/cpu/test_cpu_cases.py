"""The shared cases of the ops with a CPU kernel, on each instruction set that the machine has."""

import pytest

import normdispatch as nd
import normdispatch_cpu as cpu
from normdispatch.dispatch.registry import inventory
from normdispatch.dtypes import FLOATS
from normdispatch.testing.run import run_case
from normdispatch.testing.suites import SUITES, case_name

SERVED = {kernel.op for kernel in inventory().kernels if kernel.backend == "cpu"}
CASES = [case for suite in SUITES.values() if suite.kernel_op in SERVED for case in suite.cases]


def mixes_float64(case):
    only_selects = "mask" if case.op == "masked_mean" else "padding_mask"
    dtypes = {dtype for name, dtype in case.dtypes.items() if name != only_selects}
    dtypes |= {case.options.get("round_to"), case.options.get("out_dtype")}
    return "float64" in dtypes and len(dtypes.intersection(FLOATS)) > 1


@pytest.mark.parametrize("case", [case for case in CASES if not mixes_float64(case)], ids=case_name)
def test_case(isa, case):
    if isa != cpu.instruction_sets()[0]:  # The guard's check would take as long again as the case's.
        nd.configure(verify="off")
    run_case(case)


# A refused attention call goes on to its steps, so its own tests look for the reason.
@pytest.mark.parametrize("case", [it for it in CASES if mixes_float64(it) and it.op != "attention"], ids=case_name)
def test_float64_among_other_dtypes_is_refused_with_a_reason(case):
    with pytest.raises(nd.NoKernelError, match="float64 is mixed"):
        run_case(case)
