"""Walk a model, decide what happens to each layer, and apply the changes together."""

from contextlib import ExitStack

import paddle

from normdispatch.errors import describe_exception
from normdispatch.models.devices import flag_advice
from normdispatch.models.replacement import Skip
from normdispatch.models.rules import decide
from normdispatch.models.summary import Patch, PatchedLayer, SkippedLayer
from normdispatch.nn.class_swap import ClassSwap, stock_class
from normdispatch.nn.compiled import is_compiled
from normdispatch.verify.notices import warn_once

_COMPILED_NOTE = (
    "This model goes through to_static. Traced code runs Paddle's own ops, and programs that were "
    "traced before patching keep the stock layers."
)


def patch(model: paddle.nn.Layer) -> Patch:
    """Make the known layers of `model` run through normdispatch, in place.

    Parameters, state-dict keys, hooks, rounding and result dtypes stay as they are, and no other model is affected.
    Patching again changes nothing more. If this raises, nothing has changed.

    Returns a `Patch`: print it to see what changed and what was skipped, or call its `undo()`.
    """
    if not isinstance(model, paddle.nn.Layer):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"model must be an instance of paddle.nn.Layer, got {given}")

    layers = list(model.named_sublayers(include_self=True))
    changes: list[ClassSwap] = []
    patched: list[PatchedLayer] = []
    skipped: list[SkippedLayer] = []
    for name, layer in layers:
        class_name = stock_class(layer).__name__
        try:
            decision = decide(layer)
        except Exception as error:  # Reading a layer's attributes may run any code of its own.
            decision = Skip(f"it could not be examined ({describe_exception(error)})")
        if isinstance(decision, Skip):
            skipped.append(SkippedLayer(name, class_name, decision.reason))
        elif decision is not None:
            changes.append(decision)
            patched.append(PatchedLayer(name, class_name, decision.description, decision.is_applied()))

    notes = [_COMPILED_NOTE] if any(is_compiled(layer) for _, layer in layers) else []
    for advice in flag_advice(model):
        notes.append(advice)
        warn_once(advice, advice)
    _apply_all_or_none(changes)
    return Patch(stock_class(model).__name__, changes, patched, skipped, notes)


def _apply_all_or_none(changes: list[ClassSwap]) -> None:
    with ExitStack() as rollback:
        for change in changes:
            if not change.is_applied():
                change.apply()
                rollback.callback(change.undo)
        rollback.pop_all()
