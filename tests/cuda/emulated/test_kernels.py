"""The kernels' values."""

import pytest
from emulation import DESCENDING, SCRAMBLED, WITHOUT_PADDLE, schedule, take_launches
from launcher_cases import EDGE_CASES, SHARED_CASES, case_name, run_case

from normdispatch.ops.batch_norm.cases import Case as BatchNorm
from normdispatch.ops.case import MismatchError
from normdispatch_cuda import catalogue

pytestmark = WITHOUT_PADDLE

FORWARD_KERNELS = {
    "rms_norm": "rms_norm_forward",
    "add_rms_norm": "rms_norm_forward",
    "layer_norm": "layer_norm_forward",
    "add_layer_norm": "layer_norm_forward",
    "mask_add": "mask_add_forward",
    "masked_softmax": "masked_softmax_forward",
    "batch_norm": "batch_norm_normalise",
}


def named(*names):
    return [case for case in (*SHARED_CASES, *EDGE_CASES) if f"{case.op}/{case.name}" in names]


def run(case, memory, card):
    results = run_case(case, memory, card, stream=7)
    launches = take_launches()
    assert any(kernel.startswith(FORWARD_KERNELS[case.op]) for kernel, _, _ in launches)
    assert {stream for _, _, stream in launches} == {7}
    return results, [kernel for kernel, _, _ in launches]


@pytest.mark.parametrize("case", SHARED_CASES, ids=case_name)
def test_a_shared_case(case, memory, large_card):
    run(case, memory, large_card)


@pytest.mark.parametrize("case", EDGE_CASES, ids=case_name)
def test_an_edge(case, memory, small_card):
    with schedule(DESCENDING):
        run(case, memory, small_card)


@pytest.mark.parametrize("name", ["mask_add/stages_over_rows", "mask_add/stages_over_all"])
def test_a_long_sum_takes_two_stages(name, memory, small_card):
    (case,) = named(name)
    assert run(case, memory, small_card)[1].count("sum_parts_any") == 2


def test_batch_norm_gives_nan_for_a_variance_beyond_float32(memory, small_card):
    with pytest.raises(MismatchError, match="y is NaN in 32 of 32"):
        run(BatchNorm("", (2, 2, 8), "float32", spread=1e21), memory, small_card)


def test_every_kernel_gives_the_same_bits_in_any_order_of_threads(memory, small_card):
    """Rows of several warps, several rows to a block, and blocks that come back for more."""
    launched = set()
    for case in named(
        "add_rms_norm/rows_of_warps_in_turn",
        "rms_norm/wide_rows_in_turn",
        "add_layer_norm/rows_of_warps_in_turn",
        "layer_norm/wide_rows_in_turn",
        "mask_add/every_mask",
        "masked_softmax/width_2049",
        "batch_norm/700x9x8",
        "batch_norm/700x9x8_last",
    ):
        results, kernels = run(case, memory, small_card)
        launched.update(kernels)
        for order in (DESCENDING, SCRAMBLED):
            with schedule(order):
                assert run(case, memory, small_card)[0] == results, case_name(case)
    assert launched == {catalogue.entry_name(*instance) for instance in catalogue.INSTANCES}
