"""The calls that every mask_add and masked_softmax kernel must get right, as data."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from normdispatch.dispatch.dtypes import FLOATS, LARGEST, Array, round_values


class Mask(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    hidden: float | None = None  # a float mask has this at hidden positions and 0 elsewhere; None: random values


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

    def __str__(self) -> str:
        return f"{self.op}-{self.name}-{self.dtype}"

    @property
    def dtypes(self) -> dict[str, str]:
        masks = {"mask": self.mask, "padding_mask": self.padding_mask}
        return {"scores": self.dtype, **{name: mask.dtype for name, mask in masks.items() if mask is not None}}

    def arrays(self) -> dict[str, Array]:
        """Seeded inputs, as float64 values that their dtypes hold exactly. Masks hide their first row wholly."""
        random = np.random.default_rng(0)
        arrays = {"scores": round_values(self.spread * random.standard_normal(self.shape), self.dtype)}
        if self.mask is not None:
            shape, dtype, hidden = self.mask
            keep = _random_keep(random, shape)
            if dtype not in FLOATS:
                arrays["mask"] = keep
            else:
                values = random.standard_normal(shape) if hidden is None else np.where(keep, 0, hidden)
                arrays["mask"] = round_values(values, dtype)
        if self.padding_mask is not None:
            arrays["padding_mask"] = _random_keep(random, self.padding_mask.shape)
        return arrays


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
        case("every_mask", Mask(per_batch, dtype), padding_mask=Mask((2, 21), "int64"), options=causal, trainable=both),
    ]
    if op == "masked_softmax":
        cases += [replace(cases[-1], name=f"scale_{s}", options={**causal, "scale": s}) for s in (0.3, -2.0, 0.0)]
    return cases


CASES = [case for op in ("mask_add", "masked_softmax") for dtype in FLOATS for case in _cases(op, dtype)]
