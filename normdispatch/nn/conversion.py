"""Turning a model's batch norm layers into sync ones."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

from normdispatch.nn.batch_norm import BatchNorm, GroupHandle, SyncBatchNorm
from normdispatch.nn.class_swap import ClassSwap, LayerClass, obstacle, set_class, stock_class
from normdispatch.nn.compiled import drop_leftover_forward
from normdispatch.nn.stock_batch_norm import PADDLES, BatchNormForward, base_of


def convert_sync_batchnorm(model: paddle.nn.Layer, group: Any = None) -> paddle.nn.Layer:
    """Make every batch norm in `model` sync over `group` (by default all ranks), in place. Returns `model`.

    Each layer stays the same object, so its parameters, state-dict keys, mode, hooks and settings are kept. It becomes
    a `SyncBatchNorm`; a subclass, or a legacy paddle.nn.BatchNorm, keeps its class and its own behaviour instead.
    If a layer cannot be converted, this raises and nothing has changed.
    """
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be an instance of paddle.nn.Layer, not {type(model).__name__}")
    handle = GroupHandle(group)
    changes = [
        (layer, _plan(name, layer, base))
        for name, layer in model.named_sublayers(include_self=True)
        if (base := base_of(layer, (*PADDLES, BatchNorm, SyncBatchNorm))) is not None
    ]
    for layer, change in changes:
        layer._sync, layer._cast_to_low_precision = handle, False
        change()
    return model


def _plan(name: str, layer: paddle.nn.Layer, base: LayerClass) -> Callable[[], None]:
    if reason := obstacle(layer, base, calls_helpers=True):
        raise ValueError(f"cannot convert {name or 'the layer'}, a {stock_class(layer).__name__}: {reason}")
    if stock_class(layer) is base and base is not paddle.nn.BatchNorm:
        return functools.partial(_become_sync_layer, layer)
    return ClassSwap(layer, base, BatchNormForward(synced=True)).apply


def _become_sync_layer(layer: paddle.nn.Layer) -> None:
    drop_leftover_forward(layer)
    set_class(layer, SyncBatchNorm)
