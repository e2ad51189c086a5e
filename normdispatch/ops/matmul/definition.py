"""The product as the dispatcher sees it. Only `attention` calls it, with arguments that it has checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from paddle import Tensor

from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.dispatcher import dispatch
from normdispatch.dispatch.op import Description, Op, Tensors, size_bucket
from normdispatch.ops.matmul import composed, sampling


class Matmul(Op):
    name = "attention.matmul"
    inputs = required = ("a", "b")
    positional = ("a", "b", "transpose_b")
    features = frozenset[str]()
    composed_forward = staticmethod(composed.forward)
    composed_backward = staticmethod(composed.backward)
    other_composed_forms = composed.OTHER_FORMS
    sample_forward = staticmethod(sampling.sample_forward)
    sample_backward = staticmethod(sampling.sample_backward)

    def describe(self, inputs: Mapping[str, TensorSpec], options: tuple[Any, ...]) -> Description:
        a, b = inputs["a"], inputs["b"]
        (transpose_b,) = options
        y = TensorSpec((*a.shape[:-1], b.shape[-2 if transpose_b else -1]), a.dtype)
        return Description({"y": y}, {"transpose_b": transpose_b}, frozenset())

    def call_class(self, call: Call) -> object:
        specs = (*call.inputs.values(), call.outputs["y"])
        return call.options, [
            (size_bucket(spec.size), size_bucket(spec.shape[-1]), spec.shape[-1] % 8) for spec in specs
        ]

    def precisions(self, call: Call) -> Iterable[str | None]:
        # GPUs may multiply float32 in TF32, which has float16's ten bits.
        return [call.dtype, "float16" if call.dtype == "float32" else None]

    def saved(self, call: Call) -> tuple[str, ...]:
        return self.inputs

    def run_backward(self, backward: Callable[..., Any], call: Call, grads: Tensors, saved: Tensors) -> Any:
        return backward(grads["y"], saved["a"], saved["b"], call.options["transpose_b"])


MATMUL = Matmul()


def matmul(a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
    """One product alone, for its cases."""
    return dispatch(MATMUL, (a, b), (transpose_b,))
