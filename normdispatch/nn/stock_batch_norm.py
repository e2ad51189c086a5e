"""Run Paddle's own batch norm layers through our ops, and convert a model's layers to sync ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from normdispatch._paddle.tracing import append_activation, not_rewritten
from normdispatch.autograd.copies import make_contiguous
from normdispatch.nn.batch_norm import BatchNorm, GroupHandle, SyncBatchNorm
from normdispatch.nn.class_swap import (
    BUILDERS,
    ClassSwap,
    LayerClass,
    Recipe,
    reason_not_to_swap,
    set_class,
    stock_class,
)
from normdispatch.ops.batch_norm.op import batch_norm, sync_batch_norm

_FIXED_RANK = (paddle.nn.BatchNorm1D, paddle.nn.BatchNorm2D, paddle.nn.BatchNorm3D)
STOCK_CLASSES = (*_FIXED_RANK, paddle.nn.SyncBatchNorm, paddle.nn.BatchNorm)


def base_of(layer: paddle.nn.Layer, known: tuple[LayerClass, ...]) -> LayerClass | None:
    return next((cls for cls in stock_class(layer).__mro__ if cls in known), None)


@dataclass(frozen=True)
class BatchNormForward:
    """This replaces the `forward` of a class in STOCK_CLASSES, or of our own BatchNorm."""

    synced: bool

    @property
    def recipe(self) -> Recipe:
        return "batch_norm", {"synced": self.synced}

    @property
    def description(self) -> str:
        return "nd.sync_batch_norm" if self.synced else "nd.batch_norm"

    def build_forward(self, base: LayerClass) -> Callable[..., Any]:
        # SOT cannot find the methods of a dataclass, so the forward uses nothing of `self`.
        run, synced = _run_legacy if base is paddle.nn.BatchNorm else _run, self.synced

        # Callers may pass the input by keyword, and the classes differ in what they call it.
        def takes_x(layer: paddle.nn.Layer, x: Tensor) -> Tensor:
            return run(layer, x, synced)

        def takes_input(layer: paddle.nn.Layer, input: Tensor) -> Tensor:
            if base in _FIXED_RANK:
                layer._check_input_dim(input)
            return run(layer, input, synced)

        return not_rewritten(takes_x if issubclass(base, (paddle.nn.SyncBatchNorm, BatchNorm)) else takes_input)


BUILDERS["batch_norm"] = lambda base, synced: BatchNormForward(synced)


def _run(layer: paddle.nn.Layer, x: Tensor, synced: bool) -> Tensor:
    return _normalise(layer, x, synced, layer._data_format, layer._use_global_stats)


def _run_legacy(layer: paddle.nn.Layer, x: Tensor, synced: bool) -> Tensor:
    # For the legacy layer False is the default, and does not override eval mode.
    is_global = layer._use_global_stats or not (layer.training or layer._trainable_statistics)
    return append_activation(_normalise(layer, x, synced, layer._data_layout, bool(is_global)), layer._act)


def _normalise(layer: paddle.nn.Layer, x: Tensor, synced: bool, data_format: str, is_global: bool | None) -> Tensor:
    # Paddle saves a copy of a strided input, which the caller may therefore change before backward.
    x = make_contiguous(x) if type(x) is Tensor and paddle.in_dynamic_mode() else x
    tensors = x, layer._mean, layer._variance, layer.weight, layer.bias
    settings = layer.training, layer._momentum, layer._epsilon, data_format, is_global
    if not synced:
        return batch_norm(*tensors, *settings)
    handle = vars(layer).get("_sync")  # Paddle's own sync layer has no group.
    return sync_batch_norm(*tensors, *settings, group=handle and handle.group)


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
        (layer, _plan_conversion(name, layer, base))
        for name, layer in model.named_sublayers(include_self=True)
        if (base := base_of(layer, (*STOCK_CLASSES, BatchNorm, SyncBatchNorm))) is not None
    ]
    for layer, change in changes:
        layer._sync, layer._cast_to_low_precision = handle, False
        change()
    return model


def _plan_conversion(name: str, layer: paddle.nn.Layer, base: LayerClass) -> Callable[[], None]:
    if reason := reason_not_to_swap(layer, base, calls_helpers=True):
        raise ValueError(f"cannot convert {name or 'the layer'}, a {stock_class(layer).__name__}: {reason}")
    if stock_class(layer) is base and base is not paddle.nn.BatchNorm:
        return lambda: set_class(layer, SyncBatchNorm)
    return ClassSwap(layer, base, BatchNormForward(synced=True)).apply
