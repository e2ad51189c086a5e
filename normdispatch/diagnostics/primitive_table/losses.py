"""Losses, before any reduction."""

from __future__ import annotations

from typing import Any

import numpy as np

from normdispatch.diagnostics.primitive_table.activations import sigmoid, softmax
from normdispatch.diagnostics.primitive_table.row import (
    Row,
    elementwise,
    kernel,
)
from normdispatch.dtypes import Array

# The labels that CTC reads from each sequence. The repeated one needs a blank, which is 0, in between.
_TEXT = 1, 3, 3


def _is_label(x: Array, labels: Array) -> Array:
    return np.asarray(np.arange(x.shape[-1]) == labels)


def _binary_entropy(chance: Array, target: Array) -> Array:
    return np.asarray(-target * np.log(chance) - (1 - target) * np.log1p(-chance))


def _huber(x: Array, target: Array) -> Array:
    distance = abs(x - target)
    return np.asarray(np.where(distance < 1, distance**2 / 2, distance - 0.5))


def _run_ctc(p: Any, logits: Any) -> Any:
    steps, batch, _ = logits.shape
    labels = p.to_tensor(np.array([_TEXT] * batch, np.int32))
    lengths = (p.to_tensor(np.full(batch, length, np.int64)) for length in (steps, len(_TEXT)))
    return kernel(p, "warpctc", logits, labels, *lengths, 0, False)


def _ctc(logits: Array) -> tuple[Array, Array]:
    """Return each sequence's loss and the gradient of its logits, by the forward-backward algorithm."""
    states = np.zeros(2 * len(_TEXT) + 1, int)
    states[1::2] = _TEXT
    count, chances = len(states), softmax(logits)
    moves = np.eye(count) + np.eye(count, k=1) + np.eye(count, k=2) * (states[:, None] != states)
    emitted = chances[..., states]
    before, after = np.zeros_like(emitted), np.zeros_like(emitted)
    before[0, :, :2], after[-1, :, -2:] = emitted[0, :, :2], 1
    for step in range(1, len(logits)):
        before[step] = before[step - 1] @ moves * emitted[step]
        after[-step - 1] = (after[-step] * emitted[-step]) @ moves.T
    total = (before[0] * after[0]).sum(-1, keepdims=True)
    return -np.log(total), chances - (before * after / total) @ np.eye(logits.shape[-1])[states]


ROWS = (
    Row(
        "cross_entropy",
        "softmax_with_cross_entropy",
        "bhnm bhn1:index",
        lambda p, x, labels: p.nn.functional.softmax_with_cross_entropy(x, labels),
        lambda x, labels: -np.log(np.take_along_axis(softmax(x), labels, -1)),
        lambda g, y, x, labels: (g * (softmax(x) - _is_label(x, labels)),),
    ),
    Row(
        "nll_loss",
        "nll_loss",
        "nm n:index",
        lambda p, x, labels: p.nn.functional.nll_loss(x, labels, reduction="none"),
        lambda x, labels: -x[np.arange(len(x)), labels],
        lambda g, y, x, labels: (-g[:, None] * _is_label(x, labels[:, None]),),
    ),
    elementwise(
        "binary_cross_entropy",
        "bce_loss",
        "mn:fraction mn:fraction",
        lambda p, x, target: p.nn.functional.binary_cross_entropy(x, target, reduction="none"),
        _binary_entropy,
        trained=1,
    ),
    elementwise(
        "binary_cross_entropy_with_logits",
        "sigmoid_cross_entropy_with_logits",
        "mn mn:fraction",
        lambda p, x, target: kernel(p, "sigmoid_cross_entropy_with_logits", x, target, None, False, -100),
        lambda x, target: _binary_entropy(sigmoid(x), target),
        trained=1,
    ),
    elementwise(
        "smooth_l1_loss",
        "huber_loss",
        "mn mn",
        lambda p, x, target: p.nn.functional.smooth_l1_loss(x, target, reduction="none"),
        _huber,
    ),
    elementwise(
        "kl_div",
        "kldiv_loss",
        "mn mn:fraction",
        lambda p, x, target: p.nn.functional.kl_div(x, target, reduction="none"),
        lambda x, target: target * (np.log(target) - x),
        trained=1,
    ),
    elementwise(
        "label_smooth",
        "label_smooth",
        "mn:fraction",
        lambda p, x: p.nn.functional.label_smooth(x, epsilon=0.25),
        lambda x: 0.75 * x + 0.25 / x.shape[-1],
    )._replace(takes_any_shape=False),
    Row("ctc_loss", "warpctc", "ybn", _run_ctc, lambda x: _ctc(x)[0], lambda g, y, x: (g * _ctc(x)[1],)),
)
