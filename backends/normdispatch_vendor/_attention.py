"""The vendors' fused attention kernels, with our meaning for masks.

Each aligns its causal flag in its own way, so it gets that flag only for as many queries as keys, and only without a
mask. Everything else that hides a key is folded into one whole mask. Only half types are served, because these
kernels multiply float32 in fewer bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import paddle
from paddle import Tensor

import normdispatch as nd

from ._entry import FLOAT32, HALVES, Entry
from ._layout import aligned, all_trainable
from ._limits import INT32_MAX, Limit, needs_kernel
from ._system import System, filled, operator

# It takes the query, the key, the value, a [batch, 1 or heads, queries, keys] mask or None, `causal` and the scale.
Run = Callable[[Tensor, Tensor, Tensor, Tensor | None, bool, float], Tensor]

SHAPES = ("grouped_heads", "unequal_lengths")
MASKS = ("mask", "select_mask", "padding_mask")

_MOST_MASK_ELEMENTS = 2**28
# Added to a value below this, in float32, a score of up to 16 leaves no trace.
_ABSORBS_SCORES = -(2.0**28)


def dim_of(call: nd.Call) -> int:
    return call.inputs["query"].shape[3]


def lengths(call: nd.Call) -> tuple[int, int]:
    return call.inputs["query"].shape[1], call.inputs["key"].shape[1]


def mask_heads(call: nd.Call) -> int:
    mask = call.inputs.get("mask")
    return mask.shape[1] if mask else 1


def dim_up_to(most: int) -> Limit:
    return Limit(
        f"dim must be a multiple of 8, up to {most}", lambda call, system: dim_of(call) % 8 or dim_of(call) > most
    )


def _has_float_mask(call: nd.Call) -> bool:
    return "mask" in call.inputs and "select_mask" not in call.features


def _is_flag_enough(causal: bool, queries: int, keys: int) -> bool:
    return not causal or queries in (1, keys)


def needs_whole_mask(call: nd.Call) -> bool:
    return not call.features.isdisjoint(MASKS) or not _is_flag_enough(call.options["causal"], *lengths(call))


_NO_SCALE = Limit(
    "its scale is 1 / sqrt(dim), and scaling a half-precision query first would round it",
    lambda call, system: not math.isclose(call.options["scale"], dim_of(call) ** -0.5, rel_tol=1e-6),
)
_LARGE = Limit(
    "it is untested with a query or a key of over 2^31 - 1 elements",
    lambda call, system: max(call.inputs[name].size for name in ("query", "key")) > INT32_MAX,
)
_SELECTS = Limit("of the masks, it takes those that select", lambda call, system: _has_float_mask(call))
_ADDS = Limit("it needs a float mask", lambda call, system: not _has_float_mask(call))
_FLAG_ONLY = Limit(
    "a causal call needs one query, or as many as keys",
    lambda call, system: not _is_flag_enough(call.options["causal"], *lengths(call)),
)


def _hidden(like: Tensor) -> float:
    """No mask goes below this finite value, because a closed kernel may make NaN of a block of -inf."""
    return max(float(paddle.finfo(like.dtype).min), -1e30)


def additive(keep: Tensor, like: Tensor) -> Tensor:
    return _where(keep, _filled(keep.shape, 0.0, like), _hidden(like))


@dataclass(frozen=True)
class Attention:
    """What a vendor's kernel honours."""

    name: str
    load: Callable[[], Run]
    features: Sequence[str]
    dtypes: Sequence[str] = HALVES
    limits: Sequence[Limit] = ()
    backward_limits: Sequence[Limit] = ()
    has_gradient: bool = True
    has_scale: bool = False
    needs_mask: bool = False
    to_mask: Callable[[Tensor, Tensor], Tensor] = additive  # It is given the positions to keep, and the query.

    def entry(self) -> Entry:
        without_masks = [_FLAG_ONLY] * ("unequal_lengths" in self.features)
        masks = [_SELECTS, self._mask_limit()] if "mask" in self.features else without_masks
        return Entry(
            "attention",
            self.name,
            lambda: functools.partial(self._attend, self.load()),
            dtypes=self.dtypes,
            has_gradient=self.has_gradient,
            features=["causal", *self.features],
            limits=[*masks, *self._shared_limits(), *self.backward_limits],
        )

    def entry_for_float_masks(self) -> Entry:
        """The kernel's own backward is wrong for a row that a huge finite value hides."""
        return Entry(
            "attention",
            f"{self.name} with a float mask",
            lambda: functools.partial(_attend_with_addend, self.load()),
            dtypes=self.dtypes,
            has_gradient=False,
            features=["causal", *SHAPES, "mask", "mask_grad", "padding_mask"],
            limits=[_ADDS, self._mask_limit(), *self._shared_limits()],
        )

    def _shared_limits(self) -> list[Limit]:
        return [*[_NO_SCALE] * (not self.has_scale), _LARGE, *self.limits]

    def _mask_limit(self) -> Limit:
        def is_too_large(call: nd.Call, system: System) -> bool:
            size = call.inputs["query"].shape[0] * mask_heads(call) * math.prod(lengths(call))
            return size > _MOST_MASK_ELEMENTS and (self.needs_mask or needs_whole_mask(call))

        return Limit("the whole mask that it needs would have over 2^28 elements", is_too_large)

    def _attend(
        self,
        run: Run,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        mask: Tensor | None = None,
        padding_mask: Tensor | None = None,
        causal: bool = False,
    ) -> Tensor:
        queries, keys = query.shape[1], key.shape[1]
        selects = mask is not None or padding_mask is not None
        if not selects and not self.needs_mask and _is_flag_enough(causal, queries, keys):
            return run(*_operands(query, key, value), None, causal and queries > 1, scale)
        keep = _visible(query, key, mask, padding_mask, causal)
        if not selects and queries <= keys:
            return run(*_operands(query, key, value), self.to_mask(keep, query), False, scale)
        # A query that sees no key is shown all of them, so that the kernel makes no NaN in either direction.
        sees_a_key = keep.any(-1, keepdim=True)
        whole = self.to_mask(keep.logical_or(sees_a_key.logical_not()), query)
        y = run(*_operands(query, *_without_unseen(key, value, keep)), whole, False, scale)
        return _where(_heads_second(sees_a_key), y, 0.0)


def _attend_with_addend(
    run: Run,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    mask: Tensor,
    padding_mask: Tensor | None = None,
    causal: bool = False,
    mask_grad: bool = False,
) -> Tensor:
    """A row that a huge finite value hides must come out uniform. It gets a query of 0, and a mask that starts at 0."""
    keep = _visible(query, key, None, padding_mask, causal)
    if padding_mask is not None:
        key, value = _without_unseen(key, value, keep)
    addend = _where(keep, mask.astype(FLOAT32).expand([keep.shape[0], mask.shape[1], *keep.shape[2:]]), -math.inf)
    sees_a_key = (addend != -math.inf).any(-1, keepdim=True)
    addend = _where(sees_a_key, addend, 0.0)
    highest = addend.max(-1, keepdim=True)
    is_uniform = highest < _ABSORBS_SCORES
    # A row near the floor is lifted, so that its hidden keys stay far below the others.
    floor = _hidden(query)
    addend = addend - _where(highest < max(floor / 2, _ABSORBS_SCORES), highest, 0.0)
    addend = _where((addend < floor).logical_not(), addend, floor).astype(query.dtype)
    query = _where(_heads_second(is_uniform.logical_not()), query, 0.0)
    return _where(_heads_second(sees_a_key), run(*_operands(query, key, value), addend, False, scale), 0.0)


def _operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = map(aligned, all_trainable([query, key, value]))
    return query, key, value


def _visible(query: Tensor, key: Tensor, mask: Tensor | None, padding_mask: Tensor | None, causal: bool) -> Tensor:
    """It has every query, because CUDA's kernel accepts a mask of one row and then reads past it."""
    (batch, queries, _, _), keys = query.shape, key.shape[1]
    keep = filled(batch * queries * keys, 1.0, "bool", query.place).reshape([batch, 1, queries, keys])
    if causal and queries > 1:
        keep = paddle.tril(keep, keys - queries)
    if padding_mask is not None:
        keep = keep.logical_and(padding_mask.astype("bool").reshape([-1, 1, 1, keys]))
    return keep if mask is None else keep.logical_and(mask.astype("bool"))


def _without_unseen(key: Tensor, value: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """The unfilled part of a cache may hold NaN, which a weight of 0 would not remove."""
    batch, keys, key_heads, _ = key.shape
    groups = min(keep.shape[1], key_heads)
    is_seen = _heads_second(keep.reshape([batch, groups, -1, keys]).any(2).reshape([batch, groups, keys, 1]))
    return _where(is_seen, key, 0.0), _where(is_seen, value, 0.0)


def _heads_second(flags: Tensor) -> Tensor:
    """Turn [batch, heads, sequence, 1] into the operands' order."""
    return flags.transpose([0, 2, 1, 3])


def _where(keep: Tensor, values: Tensor, other: float) -> Tensor:
    """Paddle 3.0's own `where` broadcasts by adding zeros to every operand, which takes many more passes."""
    return operator("where")(keep.expand(values.shape), values, _filled(values.shape, other, values))


def _filled(shape: Sequence[int], value: float, like: Tensor) -> Tensor:
    return operator("full")(list(shape), value, like.dtype, like.place)


@functools.cache
def _fixed_seed() -> Tensor:
    """Without it, most ports draw a seed even for no dropout, and a guarded call would shift later random numbers."""
    return filled(2, 0, "int64", paddle.CPUPlace())


def run_flash_attn(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, _: float) -> Tensor:
    is_test = not paddle.is_grad_enabled()
    return operator("flash_attn")(query, key, value, _fixed_seed(), mask, 0.0, causal, False, is_test, "")[0]


def flash_attn(
    features: Sequence[str], limits: Sequence[Limit], dtypes: Sequence[str] = HALVES, backward: Sequence[Limit] = ()
) -> Attention:
    """Paddle's own kernel, which several devices implement."""
    return Attention(
        "flash_attn",
        lambda: run_flash_attn,
        features,
        dtypes,
        limits=[*limits, needs_kernel(lambda: "flash_attn")],
        backward_limits=[*backward, needs_kernel(lambda: "flash_attn", in_backward=True)],
    )
