"""Cases at the edges of the CUDA kernels' geometry, beyond those that every backend shares."""

import itertools
from dataclasses import dataclass

import numpy as np
import without_paddle  # noqa: F401

from normdispatch.dtypes import round_values
from normdispatch.ops.batch_norm.cases import Case as BatchNorm
from normdispatch.ops.layer_norm.cases import Case as LayerNorm
from normdispatch.ops.masks.cases import Case as Masked
from normdispatch.ops.masks.cases import Mask
from normdispatch.ops.rms_norm.cases import Case as RmsNorm
from normdispatch_cuda.geometry import KEPT, MOST_THREADS, USUAL_THREADS, WARP
from normdispatch_cuda.launch import DTYPES, item_bytes

BOTH = "scores", "mask"


@dataclass(frozen=True)
class Altered:
    """A case with some values of one input replaced."""

    case: object
    input: str
    alter: object  # (its values, all inputs) -> new values

    def __getattr__(self, name):
        return getattr(self.case, name)

    def arrays(self):
        arrays = self.case.arrays()
        return arrays | {self.input: round_values(self.alter(arrays[self.input], arrays), self.dtypes[self.input])}


def _widths(dtype):
    """Either side of each change in the block: one thread, a warp, three warps, one row a block, and all kept."""
    per_thread = KEPT * 16 // item_bytes(dtype)
    edges = [threads * per_thread for threads in (1, WARP // 2, WARP, 2 * WARP, USUAL_THREADS // 2, MOST_THREADS)]
    return [width + step for width in edges for step in (0, 1)] + [edges[-1] - 1, 2 * edges[-1] + 8]


def _rms_norm(dtype):
    plain = {"x": dtype, "weight": dtype}
    full = {**plain, "bias": dtype, "residual": dtype}
    for width in _widths(dtype):
        yield RmsNorm(f"width_{width}", (3, width), full)
    yield Altered(RmsNorm("ones_262144_wide", (1, 262144), {"x": dtype}), "x", lambda x, _: np.ones_like(x))
    yield RmsNorm("wide_rows_in_turn", (5, 16500), plain, {"round_to": "bfloat16"}, unaligned=True)
    yield RmsNorm("rows_of_warps_in_turn", (13, 2100), full)
    yield RmsNorm("wide_frozen_x", (3, 16500), plain, frozen=("x",))
    yield RmsNorm("wide_frozen_weight", (3, 16500), plain, frozen=("weight",))
    yield RmsNorm("one_row_with_bias", (1, 33), full)
    yield RmsNorm("no_epsilon", (3, 13), plain, {"epsilon": 0.0})
    for other in DTYPES:
        mixed = {"x": dtype, "residual": other, "weight": other, "bias": dtype}
        yield RmsNorm(f"wide_with_{other}", (2, 16403), mixed, {"out_dtype": other})


def _layer_norm(dtype):
    """The mean is large beside the spread, so that a lane past the row's end would show if it were counted."""
    plain = dict.fromkeys(("x", "weight", "bias"), dtype)
    full, centre = {**plain, "residual": dtype}, 1e4 if dtype == "float32" else 30.0
    for width in _widths(dtype):
        yield LayerNorm(f"width_{width}", (2, width), full, centre=centre)
    wide_parameters = {"x": dtype, "weight": "float32", "bias": "float32"}
    yield LayerNorm("wide_rows_in_turn", (3, 16500), wide_parameters, unaligned=True, centre=centre)
    yield LayerNorm("rows_of_warps_in_turn", (13, 2100), full, centre=centre)
    yield LayerNorm("wide_frozen_x", (2, 16500), plain, frozen=("x",), centre=centre)
    yield LayerNorm("wide_frozen_parameters", (2, 16500), plain, frozen=("weight", "bias"), centre=centre)
    yield Altered(LayerNorm("outlier_first", (2, 4100), plain), "x", _with_outlier)


def _extreme_rows(norm, dtype):
    """The squares of every other row overflow or underflow. The wide rows take the way through memory."""
    full = dict.fromkeys(("x", "weight", "bias"), dtype)
    for size, epsilon in (1e20, 1e-5), (3e37, 1e-5), (1e-24, 0.0):
        sizes = np.array([[size], [1], [size]])
        case = norm(f"extreme_{size}", (3, 70), full, {"epsilon": epsilon}, centre=1.0)
        yield Altered(case, "x", lambda x, _, sizes=sizes: x * sizes)
    yield norm("extreme_sum", (2, 70), {**full, "residual": dtype}, spread=1e25)
    if dtype == "float32":
        yield norm("extreme_wide", (1, 8200), full, spread=1e20)


def _long_sums():
    plain = {"x": "float32", "weight": "float32"}
    yield RmsNorm("many_rows", (70001, 3), {**plain, "bias": "float32"})
    yield RmsNorm("many_rows_of_a_warp", (2100, 300), {**plain, "bias": "float32"})
    # Equal terms round the same way at every step, so a long float32 sum drifts.
    yield Altered(RmsNorm("equal_values", (1, 2**20), plain), "x", lambda x, _: np.full_like(x, 1.3))
    softmax = Masked("masked_softmax", "equal_values", (1, 2**20), "float32")
    yield Altered(softmax, "scores", lambda scores, _: (np.arange(scores.size) == 0).reshape(scores.shape) * 0.3)
    for name, mask, shape in [("rows", (1, 1, 40), (3, 700, 40)), ("all", (1, 1, 1), (2, 3, 11000))]:
        yield Masked("mask_add", f"stages_over_{name}", shape, "float32", Mask(mask, "float32"), trainable=BOTH)


def _masks(op, dtype):
    shape, causal = (2, 3, 5, 21), {"causal": True}
    for width in _widths(dtype):
        mask, padding = Mask((1, 2, width), dtype), Mask((2, width), "bool")
        yield Masked(op, f"width_{width}", (2, 2, width), dtype, mask, padding, causal, BOTH)
    for kind in ("bool", "uint8", "int8", "int16", "int32", "int64", *DTYPES):
        mask, padding = Mask((2, 1, 5, 21), kind), Mask((1, 21), kind)
        yield Masked(op, f"unaligned_{kind}_masks", shape, dtype, mask, padding, unaligned=True)
        yield Masked(op, f"aligned_{kind}_masks", (2, 3, 32), dtype, Mask((2, 3, 32), kind), Mask((2, 32), kind))
    for kind in (*DTYPES, "float64"):
        case = Masked(op, f"negative_zero_{kind}_padding", shape, dtype, padding_mask=Mask((2, 21), kind))
        yield Altered(case, "padding_mask", lambda keep, _: np.where(keep, -2.0, -0.0))
    for name, value in [("nan", np.nan), ("infinity", np.inf)]:
        case = Masked(op, f"{name}_under_the_mask", shape, dtype, Mask((2, 1, 5, 21), "bool"))
        yield Altered(case, "scores", lambda scores, arrays, value=value: np.where(arrays["mask"], scores, value))
    yield Masked(op, "one_key", (2, 3, 1), dtype, Mask((2, 3, 1), dtype), Mask((2, 1), "int64"), causal, BOTH)
    yield Masked(op, "padding_of_a_matrix", (5, 21), dtype, padding_mask=Mask((5, 21), "int64"))


def _broadcasts(op):
    shape = 2, 3, 5, 21
    for sizes in itertools.product(*((1, size) for size in shape)):
        name = "x".join(map(str, sizes))
        yield Masked(op, f"added_{name}", shape, "float32", Mask(sizes, "float16"), trainable=BOTH)
        yield Masked(op, f"selected_{name}", shape, "bfloat16", Mask(sizes, "bool"))
    most = Mask((2, 1, 2, 1, 3, 1, 9), "float32")
    yield Masked(op, "most_axes", (2, 3, 2, 2, 3, 2, 9), "float32", most, trainable=BOTH)


def _with_outlier(x, _):
    x = x.copy()
    x.flat[0] = 30000.0
    return x


def _batch_norm(dtype, channels_last):
    suffix = "_last" * channels_last
    shapes = [(2, 1, 2), (1, 300, 2), (2, 2049), (9, 257, 1), (2100, 1, 9), (3, 2, 4097), (700, 9, 8), (2, 33, 129)]
    for shape in shapes:
        yield BatchNorm("x".join(map(str, shape)) + suffix, shape, dtype, channels_last, unaligned=shape[0] == 3)
    yield BatchNorm(f"mean_beyond_the_spread{suffix}", (40, 3, 500), dtype, channels_last, centre=200.0, spread=1.0)
    for shape in [(4, 2, 16), (64, 2, 2100)]:
        case = BatchNorm(f"outlier_first_of_{shape[0] * shape[2]}{suffix}", shape, dtype, channels_last, momentum=0.0)
        yield Altered(case, "x", _with_outlier)


EDGE_CASES = list(
    itertools.chain(
        _long_sums(),
        *(_extreme_rows(norm, dtype) for norm in (RmsNorm, LayerNorm) for dtype in ("float32", "bfloat16")),
        *(_rms_norm(dtype) for dtype in DTYPES),
        *(_layer_norm(dtype) for dtype in DTYPES),
        *(_masks(op, dtype) for op in ("mask_add", "masked_softmax") for dtype in DTYPES),
        *(_broadcasts(op) for op in ("mask_add", "masked_softmax")),
        *(_batch_norm(dtype, channels_last) for dtype in DTYPES for channels_last in (False, True)),
    )
)
