"""The calls that every mask_add and masked_softmax kernel must get right, with their answers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from normdispatch.dtypes import FLOATS, LARGEST, Array, compute_dtype, round_values
from normdispatch.ops.case import Arrays, Expected, Suite
from normdispatch.ops.estimates import sum_estimate
from normdispatch.ops.masks import reference


class Mask(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    hidden: float | None = None  # A float mask has this where it hides and 0 elsewhere. None gives random values.


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    shape: tuple[int, ...]
    dtype: str
    mask: Mask | None = None
    padding_mask: Mask | None = None
    options: dict[str, Any] = field(default_factory=dict)
    trainable: tuple[str, ...] = ("scores",)
    spread: float = 2.0
    unaligned: bool = False

    @property
    def dtypes(self) -> dict[str, str]:
        masks = {"mask": self.mask, "padding_mask": self.padding_mask}
        return {"scores": self.dtype, **{name: mask.dtype for name, mask in masks.items() if mask is not None}}

    def arrays(self) -> dict[str, Array]:
        """Masks hide their first row wholly."""
        random = np.random.default_rng(0)
        arrays = {"scores": round_values(self.spread * random.standard_normal(self.shape), self.dtype)}
        if self.mask is not None:
            arrays["mask"] = mask_values(random, self.mask)
        if self.padding_mask is not None:
            arrays["padding_mask"] = _random_keep(random, self.padding_mask.shape)
        return arrays

    def expected_forward(self, arrays: Arrays) -> dict[str, Expected]:
        addend, keep = self._masks(arrays)
        if self.op == "mask_add":
            y = reference.mask_add(arrays["scores"], addend, keep, self.dtype)
        else:
            y = reference.softmax(reference.logits(arrays["scores"], addend, keep, self._scale, self._wide))
        return {"y": Expected(*y, self.dtype, self._wide)}

    def expected_backward(self, arrays: Arrays, outputs: Arrays, grads: Arrays) -> dict[str, Expected]:
        if self.op == "mask_add":
            value, scale = reference.mask_add_gradient(grads["y"], self._masks(arrays)[1])
        else:
            value, scale = reference.logits_gradient(grads["y"], outputs["y"])
        expected = {"scores": Expected(value * self._scale, scale * abs(self._scale), self.dtype, self._wide)}
        if self.mask is not None and "mask" in self.trainable:
            shape = (1,) * (len(self.shape) - len(self.mask.shape)) + self.mask.shape
            axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
            dmask = sum_estimate(value.sum(axes), scale.sum(axes), (scale * scale).sum(axes))
            expected["mask"] = Expected(*dmask, self.mask.dtype, self._wide).shaped(self.mask.shape)
        return expected

    def _masks(self, arrays: Arrays) -> tuple[Array, Array]:
        is_additive, causal = self.dtypes.get("mask") in FLOATS, self.options.get("causal", False)
        return addend_and_keep(self.shape, arrays.get("mask"), is_additive, arrays.get("padding_mask"), causal)

    @property
    def _scale(self) -> float:
        return float(self.options.get("scale", 1.0))

    @property
    def _wide(self) -> str:
        return compute_dtype(self.dtype, self.dtypes.get("mask"))


def addend_and_keep(
    shape: tuple[int, ...], mask: Array | None, is_additive: bool, padding_mask: Array | None, causal: bool
) -> tuple[Array, Array]:
    """The masks, spelt out at the scores' shape."""
    addend, keep = np.zeros(shape), np.ones(shape, bool)
    if mask is not None and is_additive:
        addend += mask
    elif mask is not None:
        keep &= mask != 0
    if padding_mask is not None:
        keep &= np.expand_dims(padding_mask, tuple(range(1, len(shape) - 1))) != 0
    if causal:
        keep &= np.tri(shape[-2], shape[-1], shape[-1] - shape[-2], dtype=bool)
    return addend, keep


def mask_values(random: np.random.Generator, mask: Mask) -> Array:
    shape, dtype, hidden = mask
    keep = _random_keep(random, shape)
    if dtype not in FLOATS:
        return keep
    return round_values(random.standard_normal(shape) if hidden is None else np.where(keep, 0, hidden), dtype)


def _random_keep(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    keep = (random.random(shape) < 0.7).astype(np.float64)
    if keep.size > shape[-1]:
        keep.reshape(-1, shape[-1])[0] = 0
    return keep


def _cases(op: str, dtype: str) -> list[Case]:
    shape, per_batch = (2, 3, 5, 21), (2, 1, 5, 21)
    other = "bfloat16" if dtype == "float32" else "float32"
    causal, both = {"causal": True}, ("scores", "mask")

    def case(name: str, mask: Mask | None = None, shape: tuple[int, ...] = shape, **fields: Any) -> Case:
        return Case(op, name, shape, dtype, mask, **fields)

    sizes = [(1, 1), (3, 7), (2, 4, 64), (1, 9, 1, 129), (2, 2, 2, 3, 40), (1, 4, 300, 300), (1, 2, 20011)]
    broadcasts = [shape, per_batch, (1, 3, 5, 21), (2, 1, 1, 21), (1, 1, 5, 1), (5, 21)]
    cases = [
        *(case("x".join(map(str, size)), Mask((1, *size[1:]), dtype), size) for size in sizes),
        *(case("trained_" + "x".join(map(str, size)), Mask(size, dtype), trainable=both) for size in broadcasts),
        *(case(f"{kind}_mask", Mask(per_batch, kind)) for kind in ("bool", "int8", "int32", "int64")),
        *(case(f"{kind}_padding", padding_mask=Mask((2, 21), kind)) for kind in ("bool", "int64", "float32")),
        case("no_mask"),
        case("inference", Mask(per_batch, dtype), trainable=()),
        case("only_the_mask_trains", Mask(per_batch, dtype), trainable=("mask",)),
        case("mask_summed_over_many_rows", Mask((1, 1, 1, 40), dtype), (4, 8, 130, 40), trainable=both),
        case("mask_of_other_dtype", Mask(per_batch, other), trainable=both),
        case("whole_rows_selected", Mask((2, 1, 5, 1), "bool")),
        case("lowest_mask", Mask(per_batch, dtype, -LARGEST[dtype]), spread=20.0),
        case("infinite_mask", Mask(per_batch, dtype, -np.inf)),
        case("minus_1e9_mask", Mask(per_batch, "float64" if dtype == "float64" else "float32", -1e9)),
        case("large_scores", spread=300.0),
        case("causal", shape=(2, 3, 67, 67), options=causal),
        case("causal_with_cache", options=causal),
        case("causal_more_queries", shape=(2, 9, 4), options=causal),
        case("causal_large", shape=(1, 4, 300, 333), options=causal),
        # These use each feature alone, for a kernel that declares no other.
        case("mask_and_causal", Mask(per_batch, dtype), options=causal),
        case("mask_and_padding", Mask(per_batch, dtype), padding_mask=Mask((2, 21), "int64")),
        case("frozen_mask_of_other_dtype", Mask(per_batch, other)),
        # These have the one layout, and sizes, that vendors' fused kernels take.
        case("shared_by_heads", Mask((2, 1, 16, 64), dtype), (2, 3, 16, 64)),
        case("shared_by_heads_infinite", Mask((2, 1, 16, 64), dtype, -np.inf), (2, 3, 16, 64)),
        case("causal_square", shape=(2, 3, 64, 64), options=causal),
        case("unaligned", Mask((2, 1, 16, 64), dtype), (2, 3, 16, 64), unaligned=True),
        case("every_mask", Mask(per_batch, dtype), padding_mask=Mask((2, 21), "int64"), options=causal, trainable=both),
    ]
    if op == "masked_softmax":
        cases += [replace(cases[-1], name=f"scale_{s}", options={**causal, "scale": s}) for s in (0.3, -2.0, 0.0)]
        cases.append(case("scale_alone", Mask((2, 1, 16, 64), dtype), (2, 3, 16, 64), options={"scale": 0.3}))
    return cases


CASES = [case for op in ("mask_add", "masked_softmax") for dtype in FLOATS for case in _cases(op, dtype)]


def _suite(op: str) -> Suite:
    names = "3x7", "1x9x1x129", "1x4x300x300", "shared_by_heads", "only_the_mask_trains", "inference", "every_mask"
    timed = Case(op, "timed", (1, 8, 256, 256), "float32", Mask((1, 1, 256, 256), "float32"))
    full = Case(op, "full", (2, 2, 5, 9), "float32", Mask((2, 2, 5, 9), "float32"), trainable=("scores", "mask"))
    return Suite(op, f"normdispatch.ops.masks.op:{op}", [case for case in CASES if case.op == op], names, timed, full)


SUITES = {op: _suite(op) for op in ("mask_add", "masked_softmax")}
