"""The attention kernels of each instruction set that the machine has, against the float64 reference."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS, LARGEST, round_values
from normdispatch.ops.attention.cases import Case
from normdispatch.ops.masks.cases import Mask
from normdispatch.testing.run import run_case
from support.tensors import assert_close, normal, tensor, values

OPERANDS = "query", "key", "value"
CAUSAL = {"causal": True}
# Prefill and backward take the first, and decoding the second.
BOTH_KERNELS = pytest.mark.parametrize(
    "rows", [{"queries": 110}, {"queries": 2, "trainable": ()}], ids=["prefill", "decoding"]
)


@pytest.fixture(autouse=True)
def only_the_fused_kernel():
    nd.configure(verify="off")
    yield
    assert {*nd.stats().calls, *nd.stats().backward_calls} == {("attention", "cpu")}


@dataclass(frozen=True)
class CaseWith(Case):
    given: dict = field(default_factory=dict)

    def arrays(self):
        return super().arrays() | {name: np.asarray(array, float) for name, array in self.given.items()}


def check(dtype="float32", **fields):
    run_case(CaseWith("", dtype, **{"batch": 1, "dim": 8, **fields}))


def check_mask(mask, mask_dtype="float32", **fields):
    given = {"mask": round_values(mask, mask_dtype) if mask_dtype in FLOATS else mask, **fields.pop("given", {})}
    check(keys=mask.shape[3], mask=Mask(mask.shape, mask_dtype), given=given, **fields)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_lengths_at_the_edges_of_tiles_and_blocks(isa, dtype, causal):
    lengths = zip((1, 7, 8, 9, 16, 17, 24, 25, 47, 48, 49, 64, 97), itertools.cycle((65, 1, 64, 129, 63)))
    for (queries, keys), heads in itertools.product(lengths, (1, 3)):
        check(dtype, queries=queries, keys=keys, heads=heads, key_heads=1, options={"causal": causal})


@pytest.mark.parametrize("dtype", FLOATS)
def test_any_head_size_and_value_size(isa, dtype):
    sizes = 1, 3, 8, 15, 16, 33, 40, 64, 72, 80, 130
    for dim, value_dim in zip(sizes, (*sizes[4:], *sizes[:4]), strict=True):
        check(dtype, queries=53, keys=70, heads=1, dim=dim, value_dim=value_dim)
        check(dtype, queries=1, keys=70, heads=6, key_heads=2, dim=dim, value_dim=value_dim, trainable=())


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_decoding_at_the_edges_of_splits_with_any_group(isa, dtype):
    for keys, group in zip((1, 3, 15, 17, 255, 256, 257, 513, 1100), (1, 2, 3, 4, 5, 7, 16, 70, 1), strict=True):
        for queries in (1, 3):
            shapes = {"batch": 2, "queries": queries, "keys": keys, "heads": 3 * group, "key_heads": 3, "dim": 32}
            check(dtype, **shapes, options=CAUSAL, trainable=())


@BOTH_KERNELS
@pytest.mark.parametrize("causal", [False, True])
def test_windows_that_end_at_the_edges_of_blocks(isa, rows, causal):
    for window in (1, 2, 63, 64, 65, 257, 2**62):
        check(**rows, keys=320, key_heads=1, options={"window": window, "causal": causal})


@BOTH_KERNELS
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_option_over_several_blocks(isa, rows, dtype):
    trains = {"trainable": (*OPERANDS, "mask", "sinks"), **rows}
    masks = {"mask": Mask((1, 4, rows["queries"], 300), dtype), "padding_mask": Mask((2, 300), "bool")}
    options = {"causal": True, "window": 280, "softcap": 3.0, "dropout": 0.25}
    shapes = {"batch": 2, "keys": 300, "heads": 4, "key_heads": 2, "value_dim": 16}
    check(dtype, **trains, **masks, **shapes, options=options, ranges=(4, 2), has_sinks=True, has_garbage=True)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "bool", "int64"])
def test_every_broadcast_of_a_mask(kind):
    trainable = (*OPERANDS, "mask") if kind in FLOATS else OPERANDS
    for shape in itertools.product(*((1, size) for size in (2, 2, 50, 270))):
        check(batch=2, queries=50, keys=270, key_heads=1, mask=Mask(shape, kind), trainable=trainable)


@BOTH_KERNELS
@pytest.mark.parametrize(
    ("kind", "hidden"), [("float32", -LARGEST["float32"]), ("float32", -np.inf), ("float16", -65504), ("bool", 0)]
)
def test_a_dense_mask_that_hides_whole_blocks(isa, rows, kind, hidden):
    """Under the left padding some queries see nothing, and a finite mask then spreads their weight over all keys."""
    queries, keys = np.arange(330 - rows["queries"], 330)[:, None], np.arange(330)
    for keep in (keys <= queries, (keys <= queries) & (keys >= 260), (keys < 64) | (keys == queries), keys == 200):
        mask = np.where(np.broadcast_to(keep, (1, 1, len(queries), 330)), kind == "bool", hidden)
        check_mask(mask, kind, **rows, key_heads=1)


@BOTH_KERNELS
def test_one_entry_anywhere_keeps_a_block_from_being_skipped_or_taken_as_it_is(isa, rows):
    for usual, other in (-1e30, 0), (0, -1e30), (0, 5):
        for query, key in (0, 64), (1, 127), (-1, 100), (-1, 191):
            mask = np.full((1, 1, rows["queries"], 192), usual, float)
            mask[..., :64], mask[..., query, key] = 0, other
            check_mask(mask, **rows)


@BOTH_KERNELS
def test_a_score_may_outweigh_a_large_mask(isa, rows):
    query, key = np.zeros((1, rows["queries"], 2, 8)), np.zeros((1, 200, 2, 8))
    query[..., 0], key[:, 150, :, 0] = 64, 128
    mask = np.where(np.arange(200) < 64, 0, -8190.0).reshape(1, 1, 1, 200)
    check_mask(mask, **rows, given={"query": query, "key": key}, options={"scale": 1.0})


@BOTH_KERNELS
def test_padding_of_whole_blocks_may_hold_nan(isa, rows):
    keys = np.arange(400)
    keep = np.stack([keys >= 270, keys < 70, (keys < 3) | (keys > 390), keys < 0])
    shapes = {"batch": 4, "keys": 400, "dim": 16, "has_garbage": True, **rows}
    garbage = {name: np.where(keep[..., None, None], normal(4, 400, 2, 16) // 0.5, np.nan) for name in OPERANDS[1:]}
    check(**shapes, padding_mask=Mask((4, 400), "int64"), given={"padding_mask": keep, **garbage})
    check(**shapes, mask=Mask((4, 1, 1, 400), "bool"), given={"mask": keep[:, None, None], **garbage})


@pytest.mark.parametrize("causal", [False, True])
def test_packed_documents(isa, causal):
    sizes = np.array([70, 1, 121, 64, 44])
    ends, starts = np.cumsum(sizes).repeat(sizes), (np.cumsum(sizes) - sizes).repeat(sizes)
    indices = np.stack([ends] if causal else [ends, starts], -1)[None, None]
    shapes = {"queries": 300, "keys": 300, "key_heads": 1, "ranges": (1, indices.shape[3])}
    check(**shapes, given={"startend_row_indices": indices}, options={"causal": causal})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_over_many_keys_and_many_queries(isa, dtype):
    rising = round_values(normal(1, 4200, 1, 8) * np.linspace(0.1, 3, 4200)[:, None, None], dtype)
    check(dtype, queries=20, keys=4200, heads=1, has_sinks=True, given={"key": rising})
    check(dtype, queries=3000, keys=20, key_heads=1)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_very_long_row_does_not_drift(isa, queries):
    keys = (1 << 19) + 3
    key, value = np.full((1, keys, 1, 1), -0.125), np.full((1, keys, 1, 1), 0.1)
    key[0, 0] = 0
    y = nd.attention(tensor(np.ones((1, queries, 1, 1))), tensor(key), tensor(value))
    assert_close(y, np.full((1, queries, 1, 1), 0.1))


@pytest.mark.parametrize("queries", [2, 60])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_logit_that_is_not_a_number_spoils_its_own_row_only(isa, queries, poison):
    operands = [tensor(normal(1, length, 2, 8)) for length in (queries, 300, 300)]
    for key in (0, 70, 299):
        mask = np.zeros((1, 2, queries, 300))
        mask[..., 64:] = -LARGEST["float32"]
        mask[0, 1, 1, key] = poison
        spoilt = np.zeros((1, queries, 2, 8), bool)
        spoilt[0, 1, 1] = True
        np.testing.assert_array_equal(np.isnan(values(nd.attention(*operands, tensor(mask)))), spoilt)


@pytest.mark.parametrize("queries", [1, 60])
def test_a_finite_mask_does_not_hide_a_key_that_is_nan(isa, queries):
    key, mask = normal(1, 200, 1, 8), np.where(np.arange(200) < 64, 0, -LARGEST["float32"]).reshape(1, 1, 1, 200)
    key[0, 150, 0, 7] = np.nan
    y = nd.attention(tensor(normal(1, queries, 1, 8)), tensor(key), tensor(normal(1, 200, 1, 8)), tensor(mask))
    assert np.isnan(values(y)).all()


@pytest.mark.parametrize("poisoned", ["query", "grad"])
def test_a_nan_row_gives_no_gradient_to_the_keys_that_it_does_not_see(isa, poisoned):
    arrays = {name: normal(1, 100, 1, 8, seed=seed) for seed, name in enumerate((*OPERANDS, "grad"))}
    arrays[poisoned][0, 70] = np.nan
    query, key, value, grad = (tensor(array, trainable=name != "grad") for name, array in arrays.items())
    nd.attention(query, key, value, causal=True).backward(grad)
    positions = np.arange(100)
    for operand, spoilt in (query, positions == 70), (key, positions <= 70), (value, positions <= 70):
        np.testing.assert_array_equal(np.isnan(values(operand.grad)).any((0, 2, 3)), spoilt)


@pytest.mark.parametrize("rate", [2.0**-40, 0.5, 1.0])
@BOTH_KERNELS
def test_dropout_draws_what_the_reference_draws_in_both_directions(isa, rows, rate):
    check(**rows, batch=2, keys=300, heads=4, key_heads=2, options={"dropout": rate, "causal": True})


@pytest.mark.parametrize("name", [*OPERANDS, "mask"])
def test_float64_among_other_dtypes_is_left_to_the_steps_with_a_reason(name):
    wide = {it: tensor(normal(1, 1, 1, 1), "float64") for it in (*OPERANDS, "mask")}
    with nd.use_backends("cpu", "composed"):
        explanation = nd.explain(nd.attention, **wide | {name: wide[name].astype("float32")})
    assert "float64 is mixed" in str(explanation)
    nd.reset_stats()
    nd.attention(**wide, padding_mask=tensor([[1]], "float32"))  # This one only selects, so its dtype is free.
