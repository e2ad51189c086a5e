"""The search and the comparison, without child processes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normdispatch.cure_search import find_cure
from normdispatch.diagnostics.cure import DeviceKernel, Kernels
from normdispatch.diagnostics.records import OUTPUT, Key, digest, first_difference

NAMES = [f"kernel{index}" for index in range(133)]
VALUES = np.random.default_rng(0).standard_normal((40, 251))


def needed(names, cures):
    return find_cure(lambda tried: names, cures)


@settings(derandomize=True, deadline=None)
@given(st.sets(st.sampled_from(NAMES), min_size=1, max_size=5))
def test_the_search_finds_exactly_the_faulty_names_in_few_trials(faulty):
    trials = set()

    def cures(names):
        trials.add(frozenset(names))
        return faulty <= set(names)

    assert set(needed(NAMES, cures)) == faulty
    assert len(trials) <= 10 * len(faulty) + 1


def test_a_name_that_a_later_one_makes_needless_is_dropped():
    assert needed(list("abc"), lambda names: set(names) in ({"a", "c"}, {"a"}, {"a", "b", "c"})) == ["a"]


def test_remedies_are_proposed_until_no_fault_is_left():
    hidden = {(): ["a", "b"], ("a", "b"): ["c"]}
    assert find_cure(lambda tried: hidden.get(tuple(tried), []), lambda some: {"a", "c"} <= set(some)) == ["a", "c"]


LAUNCHED = {
    "transpose2": "transpose",
    "transpose2_grad": "transpose_grad",
    "reshape": "reshape",
    "reshape2_grad": "reshape_grad",
    "reshape2_grad_grad": "reshape_double_grad",
    "fill_any": "fill",
    **{name: name for name in ("contiguous", "strided_copy", "fused", "fused_grad")},
}
KERNELS = [DeviceKernel(listed, launched, listed != "fused_grad") for listed, launched in LAUNCHED.items()]


def test_a_forward_moves_with_its_gradients_and_what_views_need_never_moves():
    kernels = Kernels("npu:0", KERNELS)
    assert sorted(kernels.movable) == ["reshape", "transpose"]
    assert kernels.entries(["reshape"]) == ["reshape", "reshape2_grad", "reshape2_grad_grad"]
    assert (kernels.name("reshape"), kernels.name("reshape", gradient=True)) == ("reshape", "reshape2_grad")


def test_an_xpu_gets_both_names_of_a_kernel():
    assert Kernels("xpu:0", KERNELS).entries(["transpose"]) == [
        "transpose2",
        "transpose",
        "transpose2_grad",
        "transpose_grad",
    ]


@pytest.mark.parametrize(
    ("found", "detail"),
    [
        (VALUES * 1.1, "is off by 10%"),
        (-VALUES, "has the wrong sign"),
        (VALUES * 0, "is zero"),
        (VALUES[::-1], "is off by"),
        (VALUES.T, "has the shape [251, 40]"),
        (np.where(VALUES.max() == VALUES, np.nan, VALUES), "has 1 values that are NaN"),
        (VALUES * (1 + 1e-4), None),
    ],
)
def test_a_digest_shows_what_is_wrong(found, detail):
    key = Key("layer", OUTPUT, "")
    symptom = first_difference({key: digest(found, "float32")}, {key: digest(VALUES, "float32")})
    assert symptom is None if detail is None else detail in symptom.detail
