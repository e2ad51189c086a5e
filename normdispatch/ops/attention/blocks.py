"""Attention's last resort: its steps, over blocks of queries, so that memory is linear in both directions."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import paddle
from paddle import Tensor

from normdispatch._paddle.devices import call_isolated, device_at, is_grad_enabled
from normdispatch._paddle.tensors import Tensors, contiguous, tensor_dtype, zeros
from normdispatch.autograd.attach import attach, can_attach
from normdispatch.autograd.nested import Graph, gradients_of
from normdispatch.dispatch.arguments import is_symbolic
from normdispatch.dispatch.op import Function
from normdispatch.dispatch.settings import scope, scoped
from normdispatch.dtypes import FLOATS, compute_dtype
from normdispatch.ops.attention.steps import Options, Position, attend, attend_whole, heads_first, swap
from normdispatch.ops.primitives import cast
from normdispatch.verify.sampling import spans

# The steps take about 35 bytes a score. A call up to this size keeps its weights, and so is not computed twice.
MOST_SCORES_AT_ONCE = 1 << 23
SCORES_PER_BLOCK = 1 << 21
# With fewer, copying the keys for each block would cost more than its products.
LEAST_QUERIES_PER_BLOCK = 64

# These are each tensor's axes for the queries and the keys, once its heads come first.
_AXES = {
    "query": (2, None),
    "key": (None, 2),
    "value": (None, 2),
    "mask": (2, 3),
    "padding_mask": (None, 1),
    "startend_row_indices": (None, 2),
}


def output(tensors: Tensors, options: Options) -> Tensor:
    query = tensors["query"]
    if is_symbolic(query):
        return attend_whole(tensors, options)[0]
    return call_isolated(device_at(query.place), is_grad_enabled(), _output, tensors, options)


def _output(tensors: Tensors, options: Options) -> Tensor:
    wanted = [
        name
        for name, it in tensors.items()
        if is_grad_enabled() and not it.stop_gradient and tensor_dtype(it) in FLOATS and name != "padding_mask"
    ]
    if len(_query_spans(tensors)) == 1 or (wanted and not can_attach()):
        return attend_whole(tensors, options)[0]
    y = call_isolated(None, False, _output_by_blocks, tensors, options)
    device, forward_scope = device_at(y.place), scope()

    def backward(grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        with scoped(**forward_scope._asdict()):
            return call_isolated(device, create_graph, gradients, grads["y"], saved, options, wanted)

    return attach({"y": y}, {name: tensors[name] for name in wanted}, tensors, backward)["y"] if wanted else y


def _query_spans(tensors: Tensors) -> list[range]:
    (batch, queries, heads, _), keys = tensors["query"].shape, tensors["key"].shape[1]
    if batch * heads * keys * queries <= MOST_SCORES_AT_ONCE:
        return [range(queries)]
    return spans(queries, max(LEAST_QUERIES_PER_BLOCK, SCORES_PER_BLOCK // (batch * heads * keys)))


class _Blocks:
    """A call with its heads first, from which the blocks are cut."""

    def __init__(self, tensors: Tensors, options: Options) -> None:
        self.spans, self.tensors, self._options = _query_spans(tensors), heads_first(tensors, options), options
        self._queries, self._keys = tensors["query"].shape[1], tensors["key"].shape[1]

    def cut(self, queries: range) -> dict[str, Tensor]:
        keys = range(self.visible_keys(queries))
        block = dict(self.tensors)
        for name in _AXES.keys() & block.keys():
            for axis, span in zip(_AXES[name], (queries, keys), strict=True):
                block[name] = block[name] if axis is None else _part(block[name], axis, span)
        return block

    def visible_keys(self, queries: range) -> int:
        return max(0, queries.stop + self._keys - self._queries) if self._options.causal else self._keys

    def output(self, block: Tensors, queries: range) -> Tensor:
        return attend(block, self._options, Position(queries.start, self._queries, self._keys))[0]


def _part(tensor: Tensor, axis: int, span: range) -> Tensor:
    if tensor.shape[axis] in (1, len(span)):
        return tensor
    return contiguous(paddle.slice(tensor, [axis], [span.start], [span.stop]))


def _output_by_blocks(tensors: Tensors, options: Options) -> Tensor:
    blocks, dtype = _Blocks(tensors, options), tensor_dtype(tensors["query"])
    (batch, _, heads, _), value = tensors["query"].shape, blocks.tensors["value"]
    # The largest block comes first, so that an allocator that keeps freed memory can reuse it for the others.
    parts = [
        blocks.output(blocks.cut(queries), queries)
        if blocks.visible_keys(queries)
        else zeros([batch, heads, len(queries), value.shape[3]], tensor_dtype(value), value.place)
        for queries in reversed(blocks.spans)
    ]
    return cast(swap(paddle.concat(parts[::-1], 2)), dtype)


def gradients(grad: Tensor, tensors: Tensors, options: Options, wanted: Sequence[str]) -> dict[str, Tensor]:
    """Those of the tensors that are named. With the grad mode on they can be differentiated again, in one block."""
    if is_grad_enabled() or len(_query_spans(tensors)) == 1:
        return _gradients_of(lambda given: attend_whole(given, options)[0], grad, tensors, wanted)
    blocks = _Blocks(tensors, options)
    # A sum over many blocks must not be rounded to a half type at each.
    blocks.tensors |= {name: _widened(blocks.tensors[name]) for name in wanted}
    grad = cast(swap(grad), tensor_dtype(blocks.tensors["query"]))
    sums = {name: _Sum(blocks.tensors[name], *_AXES.get(name, (None, None))) for name in wanted}
    for queries in reversed(blocks.spans):
        found: Tensors = {}
        if blocks.visible_keys(queries):
            function = functools.partial(blocks.output, queries=queries)
            found = _gradients_of(function, _part(grad, 2, queries), blocks.cut(queries), wanted)
        for name, total in sums.items():
            total.add(found.get(name), queries)
    totals = {name: swap(it.total()) if name in ("query", "key", "value") else it.total() for name, it in sums.items()}
    return {name: cast(total, tensor_dtype(tensors[name])) for name, total in totals.items()}


def _widened(tensor: Tensor) -> Tensor:
    return cast(contiguous(tensor), compute_dtype(tensor_dtype(tensor)))


def _gradients_of(function: Function, grad: Tensor, tensors: Tensors, wanted: Sequence[str]) -> dict[str, Tensor]:
    inputs = [tensors[name] for name in wanted]
    for index, tensor in enumerate(inputs):
        if tensor.stop_gradient or not is_grad_enabled():
            inputs[index] = tensor.detach()
            inputs[index].stop_gradient = False
    frozen = {name: tensor.detach() for name, tensor in tensors.items()}
    forward_scope = scope()

    def of_leaves(leaves: Sequence[Tensor], graph: Graph) -> list[Tensor]:
        with scoped(**forward_scope._asdict()):
            return [function(frozen | dict(zip(wanted, leaves, strict=True)))]

    return dict(zip(wanted, gradients_of(of_leaves, inputs, [grad]), strict=True))


class _Sum:
    """One tensor's gradient. Its blocks come last first, and are joined if it has a row for each query, or added."""

    def __init__(self, like: Tensor, query_axis: int | None, key_axis: int | None) -> None:
        self._like, self._key_axis = like, key_axis
        self._query_axis = query_axis if query_axis is not None and like.shape[query_axis] > 1 else None
        self._parts: list[Tensor] = []

    def add(self, part: Tensor | None, queries: range) -> None:
        shape = list(self._like.shape)
        if self._query_axis is not None:
            shape[self._query_axis] = len(queries)
        if part is None:
            part = self._zeros(shape)
        elif (axis := self._key_axis) is not None and part.shape != shape:
            shape[axis] -= part.shape[axis]
            part = paddle.concat([part, self._zeros(shape)], axis)
        self._parts = [self._parts[0] + part] if self._parts and self._query_axis is None else [part, *self._parts]

    def _zeros(self, shape: list[int]) -> Tensor:
        return zeros(shape, tensor_dtype(self._like), self._like.place)

    def total(self) -> Tensor:
        return self._parts[0] if self._query_axis is None else paddle.concat(self._parts, self._query_axis)
