"""The calls that every attention kernel must get right, with their answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from normdispatch.dtypes import FLOATS, LARGEST, Array, compute_dtype, round_values
from normdispatch.ops.attention.reference import Formula, Tile, kept, visible
from normdispatch.ops.case import Arrays, Expected, Suite
from normdispatch.ops.estimates import Estimate
from normdispatch.ops.masks.cases import Mask, addend_and_keep, mask_values

_OPERANDS = "query", "key", "value"


@dataclass(frozen=True)
class Case:
    name: str
    dtype: str
    batch: int = 2
    queries: int = 19
    keys: int = 19
    heads: int = 2
    key_heads: int | None = None
    dim: int = 16
    value_dim: int | None = None
    mask: Mask | None = None
    padding_mask: Mask | None = None
    ranges: tuple[int, int] | None = None  # These are the heads and the last axis of startend_row_indices.
    has_sinks: bool = False
    other_dtypes: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    trainable: tuple[str, ...] = _OPERANDS
    spread: float = 1.0
    has_garbage: bool = False  # The keys that no query may see hold NaN.
    unaligned: bool = False
    op = "attention"

    @property
    def dtypes(self) -> dict[str, str]:
        optional = {
            "mask": self.mask and self.mask.dtype,
            "padding_mask": self.padding_mask and self.padding_mask.dtype,
            "sinks": self.dtype if self.has_sinks else None,
            "startend_row_indices": "int32" if self.ranges else None,
            "seed": "int64" if self.options.get("dropout") else None,
        }
        given = {name: dtype for name, dtype in optional.items() if dtype}
        return dict.fromkeys(_OPERANDS, self.dtype) | given | self.other_dtypes

    def arrays(self) -> dict[str, Array]:
        random, cache = np.random.default_rng(0), (self.batch, self.keys, self.key_heads or self.heads)
        shapes = {
            "query": (self.batch, self.queries, self.heads, self.dim),
            "key": (*cache, self.dim),
            "value": (*cache, self.value_dim or self.dim),
            **({"sinks": (self.heads,)} if self.has_sinks else {}),
        }
        arrays = {
            name: round_values(
                random.standard_normal(shape) * (self.spread if name == "query" else 1), self.dtypes[name]
            )
            for name, shape in shapes.items()
        }
        if self.mask:
            arrays["mask"] = mask_values(random, self.mask)
        if self.padding_mask:  # It is the same from both ends, as is the garbage, since `check` also reverses the axes.
            distance = np.minimum(np.arange(self.keys), np.arange(self.keys)[::-1])
            arrays["padding_mask"] = 1.0 * (distance >= 2 * np.arange(1, self.padding_mask.shape[0] + 1)[:, None])
        if self.ranges:
            shape = self.batch, self.ranges[0], self.keys, self.ranges[1]
            arrays["startend_row_indices"] = 1.0 * random.integers(0, self.queries + 1, shape)
        if "seed" in self.dtypes:
            arrays["seed"] = np.array([2.0**52 + 12345])
        for name in ("key", "value") if self.has_garbage else ():
            arrays[name] = np.where(self._is_seen(arrays), arrays[name], np.nan)
        return arrays

    def _selection(self, arrays: Arrays, keys: int) -> tuple[Array, Array]:
        shape, is_added = (self.batch, self.heads, self.queries, keys), self.dtypes.get("mask") in FLOATS
        return addend_and_keep(shape, arrays.get("mask"), is_added, arrays.get("padding_mask"), False)

    def _is_seen(self, arrays: Arrays) -> Array:
        keys = self.options.get("filled", self.keys)
        keep = self._selection(arrays, keys)[1].reshape(self.batch, self.key_heads or self.heads, -1, keys)
        return np.asarray(keep.any(2).swapaxes(1, 2)[..., None])

    def _tile(self, arrays: Arrays) -> Tile:
        count = self.options.get("filled", self.keys)
        rows, keys = np.arange(self.queries)[:, None], np.arange(count)
        key, value = (
            self._per_head(np.where(self._is_seen(arrays), arrays[it][:, :count], 0), 2) for it in _OPERANDS[1:]
        )
        ranges = []
        if self.ranges:
            ranges = list(np.moveaxis(self._per_head(arrays["startend_row_indices"], 1)[:, :, None], -1, 0))
        addend, keep = self._selection(arrays, count)
        factors: Array | float = 1.0
        if "seed" in arrays:
            all_rows = np.arange(self.batch * self.heads * self.queries).reshape(self.batch, self.heads, -1, 1)
            factors = kept(int(arrays["seed"][0]), all_rows, keys, self.options["dropout"])
        return Tile(
            query=arrays["query"].swapaxes(1, 2),
            key=key.swapaxes(1, 2),
            value=value.swapaxes(1, 2),
            addend=addend if self.dtypes.get("mask") in FLOATS else None,
            keep=keep & visible(rows, keys, count - self.queries, self.options, ranges),
            kept=factors,
            sink=arrays["sinks"][:, None, None] if self.has_sinks else -np.inf,
        )

    def _per_head(self, values: Array, axis: int) -> Array:
        return values.repeat(self.heads // values.shape[axis], axis)

    @property
    def _floats(self) -> list[str]:
        return [dtype for name, dtype in self.dtypes.items() if name in (*_OPERANDS, "mask") and dtype in FLOATS]

    def _formula(self) -> Formula:
        scale, wide = self.options.get("scale", self.dim**-0.5), compute_dtype(*self._floats)
        return Formula(scale, self.options.get("softcap"), wide, [self.dtype])

    def expected_forward(self, arrays: Arrays) -> dict[str, Expected]:
        y = self._formula().output(self._tile(arrays))
        return {"y": Expected(y.value.swapaxes(1, 2), y.scale.swapaxes(1, 2), self.dtype)}

    def expected_backward(self, arrays: Arrays, outputs: Arrays, grads: Arrays) -> dict[str, Expected]:
        formula, tile, grad = self._formula(), self._tile(arrays), grads["y"].swapaxes(1, 2)
        normaliser = formula.normaliser(tile)
        weights, row_sums = formula.weights(tile, normaliser), formula.row_sums(grad, formula.output(tile))
        dlogits = formula.logits_gradient(tile, weights, grad, row_sums)
        dscores = formula.scores_gradient(tile, dlogits)
        dkey, dvalue = formula.key_and_value_gradients(tile, weights, dscores, grad)

        def per_key_head(terms: Estimate) -> Estimate:
            shape = self.batch, self.key_heads or self.heads, -1, *terms.value.shape[2:]
            return Estimate(*(it.reshape(shape).sum(2) for it in terms))

        heads_first = formula.product(dscores, tile.key), per_key_head(dkey), per_key_head(dvalue)
        found = {name: [it.swapaxes(1, 2) for it in both] for name, both in zip(_OPERANDS, heads_first, strict=True)}
        if self.mask:
            shape = (1,) * (4 - len(self.mask.shape)) + self.mask.shape
            found["mask"] = list(formula.summed(dlogits, tuple(axis for axis in range(4) if shape[axis] == 1)))
        found["sinks"] = list(formula.summed(formula.sink_gradient(tile, normaliser, row_sums), (0, 2, 3)))
        return {
            name: Expected(found[name][0], found[name][1], self.dtypes[name], self.dtype).shaped(arrays[name].shape)
            for name in self.trainable
        }


def _cases(dtype: str) -> list[Case]:
    def case(name: str, **fields: Any) -> Case:
        return Case(name, dtype, **fields)

    per_batch, padding, causal = (2, 1, 19, 19), Mask((2, 19), "int64"), {"causal": True}
    other, with_mask = "bfloat16" if dtype == "float32" else "float32", (*_OPERANDS, "mask")
    long = {"batch": 1, "queries": 300, "keys": 300, "dim": 40}
    decoding = {"queries": 1, "heads": 6, "key_heads": 2, "dim": 64, "trainable": ()}
    return [
        # These use each feature alone, for a kernel that declares no other.
        case("plain"),
        case("one_of_each", batch=1, queries=1, keys=1, heads=1, dim=1),
        case("dim_72", queries=70, keys=70, dim=72, batch=1),
        case("long", **long),
        case("inference", trainable=()),
        case("unaligned", unaligned=True),
        case("large_scores", spread=64.0),
        *(case(f"only_{name}_trains", trainable=(name,)) for name in _OPERANDS),
        case("scale", options={"scale": -0.6}),
        case("grouped_heads", heads=6, key_heads=2),
        case("unequal_lengths", keys=45),
        case("value_dim", value_dim=5),
        case("value_of_other_dtype", other_dtypes={"value": other}),
        case("causal", options=causal),
        case("causal_long", **long, options=causal),
        case("window", options={"window": 3}),
        case("softcap", spread=4.0, options={"softcap": 2.5}),
        case("sinks", has_sinks=True, trainable=(*_OPERANDS, "sinks")),
        case("dropout", options={"dropout": 0.3}),
        case("padding", padding_mask=padding, has_garbage=True),
        case("float_mask", mask=Mask(per_batch, dtype)),
        case("lowest_mask", mask=Mask(per_batch, dtype, -LARGEST[dtype]), spread=0.25),
        case("infinite_mask", mask=Mask(per_batch, dtype, -np.inf)),
        case("bool_mask", mask=Mask((2, 2, 19, 19), "bool")),
        case("ranges_at_both_ends", ranges=(1, 2)),
        case("two_ranges", ranges=(2, 4)),
        case("filled_part_of_a_cache", keys=30, options={"filled": 19}, trainable=()),
        # These combine them.
        case("causal_with_cache", keys=45, options=causal),
        case("causal_dim_128", queries=32, keys=32, dim=128, options=causal),
        case("causal_grouped_heads", heads=6, key_heads=2, options=causal),
        case("causal_padding", padding_mask=padding, has_garbage=True, options=causal),
        case("causal_more_queries", keys=7, options=causal),
        case("causal_window", **long, options={**causal, "window": 70}),
        case("causal_documents", ranges=(1, 1), options=causal),
        case("causal_range", heads=4, key_heads=2, ranges=(2, 2), options=causal),
        case("minus_1e9_mask", mask=Mask(per_batch, "float64" if dtype == "float64" else "float32", -1e9)),
        case("unseen_keys", mask=Mask((2, 1, 1, 19), "int64"), has_garbage=True),
        case("only_the_mask_trains", mask=Mask((1, 2, 19, 19), dtype), trainable=("mask",)),
        case("trained_matrix", mask=Mask((19, 19), dtype), trainable=with_mask),
        case("trained_bias_per_key", mask=Mask((2, 1, 1, 19), other), trainable=with_mask),
        case("decoding", keys=37, **decoding, options=causal),
        case("decoding_long", batch=1, keys=2500, **decoding),
        case("decoding_in_a_cache", keys=700, **decoding, options={"filled": 650, "window": 600}),
        case(
            "everything",
            keys=33,
            heads=4,
            key_heads=2,
            value_dim=24,
            mask=Mask((1, 4, 19, 33), dtype),
            padding_mask=Mask((2, 33), "bool"),
            ranges=(4, 2),
            has_sinks=True,
            has_garbage=True,
            options={**causal, "window": 20, "softcap": 3.0, "dropout": 0.1, "scale": 0.4},
            trainable=(*with_mask, "sinks"),
        ),
    ]


SUITES = {
    "attention": Suite(
        "attention",
        "normdispatch.ops.attention.op:seeded_attention",
        [case for dtype in FLOATS for case in _cases(dtype)],
        ("plain", "causal_with_cache", "only_value_trains", "decoding"),
        Case("timed", "float32", 1, 256, 256, 8, dim=64, options={"causal": True}),
        Case("full", "float32", queries=5, keys=9, mask=Mask((2, 2, 5, 9), "float32"), trainable=(*_OPERANDS, "mask")),
    )
}
