"""Hypothesis strategies for the calls of every op, and one function that holds a backend to all of them."""

from collections import Counter

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import normdispatch as nd
from normdispatch.dispatch.contract import family
from normdispatch.dtypes import FLOATS
from normdispatch.ops.attention import cases as attention
from normdispatch.ops.batch_norm import cases as batch_norm
from normdispatch.ops.group_norm import cases as group_norm
from normdispatch.ops.layer_norm import cases as layer_norm
from normdispatch.ops.masked_mean import cases as masked_mean
from normdispatch.ops.masks import cases as masks
from normdispatch.ops.matmul import cases as matmul
from normdispatch.ops.rms_norm import cases as rms_norm
from support.strides import LAYOUTS, StridedExamination

seeded = settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

SELECTORS = ["bool", "uint8", "int8", "int32", "int64"]
# Enough for the inputs and the incoming gradients of any op.
layouts = st.lists(st.sampled_from(LAYOUTS), min_size=10, max_size=10)
# The dtypes that may meet in one call. The fast kernels take float64 only alone.
_mixable = st.sampled_from([["float32", "float16", "bfloat16"]] * 3 + [["float64"]]).map(st.sampled_from)


def subsets(names):
    return st.sets(st.sampled_from(names)).map(lambda chosen: tuple(sorted(chosen)))


def _axes(most, longest=6):
    return st.lists(st.integers(1, longest), max_size=most)


def _broadcasting_to(shape):
    return st.tuples(*(st.sampled_from([size, 1]) for size in shape))


@st.composite
def row_norm_cases(draw, case_type):
    dtype, is_rms = draw(_mixable), case_type is rms_norm.Case
    extra = draw(st.sampled_from(["residual", "gate"])) if is_rms else "residual"
    names = ["x", *draw(subsets(["weight", "bias", extra]))]
    optional = {"epsilon": st.sampled_from([1e-12, 1e-5, 1.0]), "out_dtype": dtype}
    if is_rms:
        optional["round_to"] = dtype
    if "weight" in names:
        optional["weight_offset"] = st.sampled_from([1.0, -0.25])
    return case_type(
        "drawn",
        shape=(*draw(_axes(3)), draw(st.integers(1, 300))),
        dtypes={name: draw(dtype) for name in names},
        options=draw(st.fixed_dictionaries({}, optional=optional)),
        frozen=draw(subsets(names)),
        centre=0.0 if is_rms else draw(st.sampled_from([0.0, -3.0, 100.0])),
    )


@st.composite
def group_norm_cases(draw):
    dtype, groups = draw(_mixable), draw(st.integers(1, 5))
    return group_norm.Case(
        "drawn",
        (draw(st.integers(1, 4)), groups * draw(st.integers(1, 14)), *draw(_axes(3, 7))),
        draw(st.sampled_from([groups, groups, None])),
        draw(dtype),
        channels_last=draw(st.booleans()),
        absent=draw(subsets(["weight", "bias"])),
        frozen=draw(subsets(["x", "weight", "bias"])),
        parameter_dtype=draw(dtype),
        centre=draw(st.sampled_from([0.0, -3.0, 100.0])),
        epsilon=draw(st.sampled_from([1e-5, 0.5])),
        activation=draw(st.sampled_from([None, "silu"])),
    )


@st.composite
def mask_cases(draw, op):
    dtype = draw(_mixable)
    shape = (*draw(_axes(3, 3)), draw(st.integers(1, 9)), draw(st.integers(1, 70)))
    mask_shape = _broadcasting_to(shape)
    additive = st.builds(masks.Mask, mask_shape | st.just(shape[-2:]), dtype, st.sampled_from([None, -np.inf, -6e4]))
    mask = draw(st.none() | additive | st.builds(masks.Mask, mask_shape, st.sampled_from(SELECTORS), st.none()))
    padding_shape = st.sampled_from([(shape[0], shape[-1]), (1, shape[-1])])
    padding = st.builds(masks.Mask, padding_shape, st.sampled_from([*SELECTORS, *FLOATS]), st.none())
    optional = {"causal": st.booleans()}
    if op == "masked_softmax":
        optional["scale"] = st.floats(-4, 4)
    options = draw(st.fixed_dictionaries({}, optional=optional))
    names = ["scores", "mask"] if mask and mask.dtype in FLOATS else ["scores"]
    frozen = draw(subsets(names))
    trainable = tuple(name for name in names if name not in frozen)
    return masks.Case(op, "drawn", shape, draw(dtype), mask, draw(st.none() | padding), options, trainable)


@st.composite
def masked_mean_cases(draw):
    shape = tuple(draw(_axes(4, 9)))
    return masked_mean.Case(
        "drawn",
        shape,
        draw(st.sampled_from(FLOATS)),
        mask_dtype=draw(st.sampled_from([*SELECTORS, *FLOATS])),
        mask_shape=draw(_broadcasting_to(shape)),
        share_kept=draw(st.sampled_from([0.6, 0, 1])),
        trainable=draw(st.sampled_from([("values",), ()])),
    )


def matmul_cases():
    sizes = st.tuples(*[st.integers(1, 3)] * 2, *[st.integers(1, 20)] * 3)
    dtype, trainable = st.sampled_from(["float32", "float64"]), st.sampled_from([("a", "b"), ("a",), ("b",), ()])
    return st.builds(matmul.Case, st.just("drawn"), sizes, dtype, st.booleans(), trainable, st.just(False))


@st.composite
def attention_cases(draw):
    dtype, causal = draw(_mixable), draw(st.booleans())
    batch, key_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    queries, keys, dim, value_dim = (draw(st.integers(1, most)) for most in (20, 40, 20, 20))
    heads, mask_shape = key_heads * group, _broadcasting_to((batch, key_heads * group, queries, keys))
    additive = st.builds(masks.Mask, mask_shape, dtype, st.sampled_from([None, -np.inf, -6e4]))
    mask = draw(st.none() | additive | st.builds(masks.Mask, mask_shape, st.sampled_from(SELECTORS), st.none()))
    padding = st.builds(masks.Mask, st.just((batch, keys)), st.sampled_from([*SELECTORS, *FLOATS]), st.none())
    ranges = st.tuples(st.sampled_from([1, key_heads, heads]), st.sampled_from([1, 2] if causal else [2, 4]))
    optional = {
        "scale": st.sampled_from([0.3, -0.5]),
        "window": st.integers(1, 25),
        "softcap": st.sampled_from([0.5, 30.0]),
        "dropout": st.sampled_from([0.1, 0.9]),
    }
    has_sinks = draw(st.booleans())
    names = ["query", "key", "value", *["mask"] * bool(mask and mask.dtype in FLOATS), *["sinks"] * has_sinks]
    frozen = draw(subsets(names))
    return attention.Case(
        "drawn",
        draw(dtype),
        *(batch, queries, keys, heads, key_heads, dim, value_dim, mask),
        padding_mask=draw(st.none() | padding),
        ranges=draw(st.none() | ranges),
        has_sinks=has_sinks,
        other_dtypes=draw(st.dictionaries(st.sampled_from(["key", "value"]), dtype, max_size=1)),
        options={"causal": causal, **draw(st.fixed_dictionaries({}, optional=optional))},
        trainable=tuple(name for name in names if name not in frozen),
    )


@st.composite
def batch_norm_cases(draw):
    dtype = draw(st.sampled_from(FLOATS))
    return batch_norm.Case(
        "drawn",
        (draw(st.integers(2, 9)), draw(st.integers(1, 70)), *draw(_axes(3, 7))),
        dtype,
        channels_last=draw(st.booleans()),
        training=draw(st.booleans()),
        absent=draw(subsets(["weight", "bias"])),
        frozen=draw(subsets(["x", "weight", "bias"])),
        parameter_dtype=None if dtype == "float64" else draw(st.sampled_from([None, "float16", "bfloat16"])),
        centre=draw(st.sampled_from([0.0, -3.0, 100.0])),
        epsilon=draw(st.sampled_from([1e-5, 0.5])),
        momentum=draw(st.sampled_from([0.9, 0.0, 1.0])),
    )


STRATEGIES = {
    "rms_norm": row_norm_cases(rms_norm.Case),
    "layer_norm": row_norm_cases(layer_norm.Case),
    "group_norm": group_norm_cases(),
    "mask_add": mask_cases("mask_add"),
    "masked_softmax": mask_cases("masked_softmax"),
    "masked_mean": masked_mean_cases(),
    "attention": attention_cases(),
    "attention.matmul": matmul_cases(),
    "batch_norm": batch_norm_cases(),
}


def check_properties(backend, op, place=None, examples=60, dtypes=FLOATS, poor_device=False):
    """Hold drawn calls of `op` to the reference, on `backend` wherever it takes them and on `composed` elsewhere.

    A `poor_device` has no `contiguous` kernel, which strided gradients and running statistics need.
    A kernel's failure raises. Returns the counts of kernel runs by (op, backend), of both directions together.
    """

    @settings(seeded, max_examples=examples)
    @given(STRATEGIES[op].filter(lambda case: set(case.dtypes.values()) <= {*dtypes, *SELECTORS}), layouts)
    def check(case, layouts):
        examination = StridedExamination(case, layouts, place, poor_device)
        examination.forward()
        if case.trainable:
            examination.backward()

    nd.reset_stats()
    previous = nd.configure(strict=True, verify="always")
    try:
        with nd.use_backends(*dict.fromkeys([backend, "composed"])):
            check()
    finally:
        nd.configure(previous)
    served = Counter(nd.stats().calls) + Counter(nd.stats().backward_calls)
    assert backend in {family(name) for _, name in served}, f"{backend} took no call: {served}"
    return served
