"""Decide what happens to a layer: a swap that is not yet applied, a `Skip`, or None. No rule changes a layer."""

import functools
from typing import Any

import paddle

from normdispatch.models import libraries
from normdispatch.models.attention import rule as attention
from normdispatch.models.devices import device_faster_in_stock
from normdispatch.models.norms import rule as norms
from normdispatch.models.norms.formula import Formula
from normdispatch.models.norms.probe import NO_NORM, objection, probe
from normdispatch.models.norms.register import LAYER_NORM, REGISTERED, RMS_NORM, described
from normdispatch.models.replacement import FORWARD, FROM_TABLE, Replacement, Skip
from normdispatch.nn.class_swap import BUILDERS, ClassSwap, LayerClass, earlier_swap, reason_not_to_swap, stock_class
from normdispatch.nn.reach import module_of
from normdispatch.nn.stock_batch_norm import STOCK_CLASSES, BatchNormForward, base_of

Decision = ClassSwap | Skip | None
_STOCK_IS_FASTER = "on {} stock should be faster: it has less work on the host, and stays in the model's dtype"


def decide(layer: paddle.nn.Layer) -> Decision:
    """A layer has one `forward`, so the first rule that knows it decides. A loss may well have a product, too."""
    # A layer that convert_sync_batchnorm has converted is ours already, and `undo` must leave it synced.
    if "_sync" in vars(layer):
        return None
    if swap := earlier_swap(layer):
        return swap
    if any(cls.__module__.startswith("normdispatch.") for cls in stock_class(layer).__mro__):
        return _registered(layer) or _attention(layer)
    return next(filter(None, (rule(layer) for rule in RULES)), None)


def _swap(layer: paddle.nn.Layer, base: LayerClass, new: Replacement) -> ClassSwap | Skip:
    if new.is_for_speed and (device := device_faster_in_stock(layer)):
        return Skip(_STOCK_IS_FASTER.format(device))
    is_formula = new.substitutions[0].callee == FORWARD and not new.is_for_speed
    reason = reason_not_to_swap(layer, base, calls_helpers=not is_formula)
    return Skip(reason) if reason else ClassSwap(layer, base, new)


def _described_class(layer: paddle.nn.Layer) -> LayerClass | None:
    """The nearest of the layer's classes that a user or a table describes decides."""
    return next((it for it in stock_class(layer).__mro__ if it in REGISTERED or libraries.row_of(it)), None)


def _registered(layer: paddle.nn.Layer) -> Decision:
    base = _described_class(layer)
    if base is None or (new := REGISTERED.get(base)) is None:
        return None
    decision = norms.mismatch(layer, base, new.recipe[1]) or _swap(layer, base, new)
    if isinstance(decision, ClassSwap) and (reason := objection(new, layer, base.forward)):
        decision.description = f"its stock code, because {reason}"
    return _or_found(layer, decision)


def _in_table(layer: paddle.nn.Layer) -> Decision:
    row = (base := _described_class(layer)) and libraries.row_of(base)
    if base is None or isinstance(row, Skip | None):
        return row if isinstance(row, Skip) else None
    if isinstance(row, Replacement) and not row.applies_to(layer):
        return None
    if (new := _from_table(base)) is None:
        return Skip(
            f"its stock code has a fault that cannot be corrected, since {libraries.unnamed_release(base.__module__)}"
        )
    if module_of(base.forward) != base.__module__ and not base.__module__.startswith("paddle."):
        return _or_found(layer, Skip(f"other code has replaced {base.__name__}.forward, so its arithmetic may differ"))
    unfit = norms.unfit_row(layer, base, row, new) if isinstance(row, Formula) else None
    return _or_found(layer, unfit or _swap(layer, base, new))


def _or_found(layer: paddle.nn.Layer, decision: ClassSwap | Skip) -> ClassSwap | Skip:
    """A layer that does not fit its description may still be a norm."""
    found = _found_norm(layer) if isinstance(decision, Skip) else None
    return found if isinstance(found, ClassSwap) else decision


def _batch_norm(layer: paddle.nn.Layer) -> Decision:
    if (base := base_of(layer, STOCK_CLASSES)) is None:
        return None
    # The sync layer is patched on every device: on a GPU, its input gradient is wrong for uneven batches.
    synced = base is paddle.nn.SyncBatchNorm
    if not synced and (device := device_faster_in_stock(layer)):
        return Skip(_STOCK_IS_FASTER.format(device))
    reason = reason_not_to_swap(layer, base, calls_helpers=True)
    return Skip(reason) if reason else ClassSwap(layer, base, BatchNormForward(synced))


def _found_norm(layer: paddle.nn.Layer) -> Decision:
    found = probe(layer)
    if isinstance(found, Replacement):
        return _swap(layer, stock_class(layer), found)
    return None if found is NO_NORM else found


def _attention(layer: paddle.nn.Layer) -> Decision:
    kind, base = attention.kind_of(layer), attention.owner_of_forward(layer)
    if not isinstance(kind, str):
        return kind
    decision = _swap(layer, base, _for_attention(kind, base))
    return None if kind == attention.CALLER and isinstance(decision, Skip) else decision


RULES = _registered, _in_table, _batch_norm, _found_norm, _attention, norms.looks_like_norm


def _from_table(base: LayerClass) -> Replacement | None:
    """A correction gets no trial, so it applies only to the releases that it was written for."""
    row = libraries.row_of(base)
    if isinstance(row, Formula):
        return _for_formula(row, base.__module__, libraries.unnamed_release(base.__module__))
    if not isinstance(row, Replacement):
        return None
    return None if any(it.corrects for it in row.substitutions) and libraries.unnamed_release(base.__module__) else row


@functools.cache
def _for_formula(row: Formula, module: str, unnamed_release: str) -> Replacement:
    def distrust(stock: object) -> str:
        return unnamed_release if module_of(stock) == module else "other code has replaced it"

    return row.replacement(distrust=distrust)


def _for_attention(kind: str, base: LayerClass) -> Replacement:
    return attention.replacement(kind, libraries.functions_for(base))


def _for_description(kind: str, base: LayerClass, **options: Any) -> Replacement:
    return described(kind, **options)


BUILDERS[FROM_TABLE[0]] = _from_table
BUILDERS.update({it: functools.partial(_for_attention, it) for it in attention.KINDS})
BUILDERS.update({it: functools.partial(_for_description, it) for it in (RMS_NORM, LAYER_NORM)})
