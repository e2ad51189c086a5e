"""Running one signature of call: try each candidate, guard its result, and move on when it fails."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from normdispatch.dispatch import health
from normdispatch.dispatch import paddle_private as private
from normdispatch.dispatch.binding import Arguments, BoundForward, bind_forward, specialised
from normdispatch.dispatch.configuration import Settings
from normdispatch.dispatch.contract import Call, Kernel
from normdispatch.dispatch.device import CPU, Device
from normdispatch.dispatch.errors import KernelError, NoKernelError, describe_exception, is_out_of_memory
from normdispatch.dispatch.fallbacks import fallback_kernels
from normdispatch.dispatch.gradients import attach, make_contiguous
from normdispatch.dispatch.guard import BadResultError, Sample, check_structure, check_values
from normdispatch.dispatch.health import BACKWARD, FORWARD
from normdispatch.dispatch.notices import logger, warn_once
from normdispatch.dispatch.op import STATE, Op, Tensors
from normdispatch.dispatch.registry import HOST
from normdispatch.dispatch.selection import Candidate
from normdispatch.dispatch.shortcut import Shortcut
from normdispatch.dispatch.statistics import count_fallback, served_tally
from normdispatch.dispatch.tensors import from_values, zeros

Result = TypeVar("Result")


class Plan:
    def __init__(self, op: Op, call: Call, device: Device, candidates: list[Candidate], settings: Settings) -> None:
        self.op, self.call, self.device, self.candidates, self.settings = op, call, device, candidates, settings
        self.kernels = [c.kernel for c in candidates if c.kernel is not None and c.refusal is None]
        self.trainable = [name for name, spec in call.inputs.items() if spec.needs_grad]
        inputs = [(name, spec.dtype, spec.needs_grad) for name, spec in call.inputs.items()]
        # Text, because a string is hashed only once.
        self.call_class = f"{device} {inputs} {call.options} {op.size_class(call)}"
        self.shortcut: Shortcut | None = None
        self._forwards: dict[Kernel, BoundForward] = {}
        self._backwards: dict[Kernel, Callable[..., Any]] = {}
        self._saved_names = op.saved(call)
        self._gradient_specs = {name: s if s and s.needs_grad else None for name, s in op.gradient_specs(call).items()}

    def run(self, tensors: Arguments) -> Any:
        """The op's result: one tensor, or a tuple of them."""
        if self.trainable and self.kernels and all(self.obstacle(kernel, BACKWARD, kernel) for kernel in self.kernels):
            raise self._no_kernel(BACKWARD, None)  # better now than after a whole forward pass
        return self._first_success(FORWARD, self.kernels, None, lambda kernel: self._forward(kernel, tensors))

    def recover(self, shortcut: Shortcut, tensors: Arguments, result: object, error: Exception | None) -> Any:
        """The shortcut raised, or returned something unexpected."""
        if error is None:
            try:
                with self.device.isolated():
                    outputs = check_structure(result, self.call.outputs, self.device)
            except BadResultError as bad_result:
                error = bad_result
            else:
                shortcut.tally.count += 1
                return as_result(outputs)
        self._fail(shortcut.kernel, FORWARD, error)
        return self.run(tensors)

    def obstacle(self, kernel: Kernel, phase: str, forward_kernel: Kernel | None = None) -> str | None:
        """Why a kernel that was selected cannot run this phase now."""
        if phase == BACKWARD and kernel.backward is None and not (kernel.differentiable and kernel is forward_kernel):
            return "has no backward"
        if phase == BACKWARD and STATE in kernel.features and kernel is not forward_kernel:
            return "its backward needs the state of its own forward"
        reason = health.quarantine_reason((kernel, phase, self.call_class))
        return reason and f"quarantined for calls like this one: {reason}"

    def _first_success(
        self, phase: str, kernels: Iterable[Kernel], forward_kernel: Kernel | None, attempt: Callable[[Kernel], Result]
    ) -> Result:
        last_error = None
        for kernel in kernels:
            if self.obstacle(kernel, phase, forward_kernel) or (phase == BACKWARD and kernel.backward is None):
                continue
            if kernel.backend == HOST and self.device.name != CPU:
                message = f"{self.op.name} on {self.device} is computed on the CPU and copied back, which is slow"
                warn_once((HOST, self.op.name, self.device.name), message)
            try:
                result = attempt(kernel)
            except Exception as error:
                self._fail(kernel, phase, error)
                last_error = error.with_traceback(None)  # its frames would keep the tensors alive
            else:
                served_tally(self.op.name, kernel.backend, phase).count += 1
                return result
        raise self._no_kernel(phase, forward_kernel) from last_error

    def _fail(self, kernel: Kernel, phase: str, error: Exception) -> None:
        if is_out_of_memory(error) or isinstance(error, (KernelError, Warning)):
            raise error
        if isinstance(error, BadResultError):
            kind, reason = error.kind, str(error)
        else:
            kind, reason = type(error).__name__, f"raised {describe_exception(error)}"
        message = f"the {kernel.backend} {phase} kernel of {self._summary()} {reason}"
        if self.settings.strict or kernel.backend == HOST:
            raise KernelError(message) from error
        self.shortcut = None
        health.quarantine((kernel, phase, self.call_class), reason)
        count_fallback(self.op.name, kernel.backend, phase, kind, reason)
        cause = (self.op.name, kernel.backend, self.device.name, phase, kind)
        warn_once(cause, f"{message}. Calls like this one go to the next backend.", error)

    def _no_kernel(self, phase: str, forward_kernel: Kernel | None) -> NoKernelError:
        reasons = [
            f"\n  {backend}: {refusal or (kernel and self.obstacle(kernel, phase, forward_kernel or kernel))}"
            for backend, kernel, refusal in self.candidates
        ]
        return NoKernelError(f"no backend can run the {phase} of {self._summary()}:{''.join(reasons)}")

    def _summary(self) -> str:
        shape = next(iter(self.call.inputs.values())).shape
        return f"{self.op.name} ({self.call.dtype} {list(shape)} on {self.device})"

    def _must_verify(self, kernel: Kernel, phase: str) -> bool:
        if kernel.backend == HOST or self.settings.verify == "off":
            return False
        return self.settings.verify == "always" or not health.is_trusted((kernel, phase, self.call_class))

    def _verify(self, kernel: Kernel, phase: str, samples: Callable[[], Iterable[Sample]]) -> None:
        # Reading a value waits for the device, which would break a capture.
        if self._must_verify(kernel, phase) and not private.is_capturing_graph():
            specs = (*self.call.inputs.values(), *self.call.outputs.values())
            named = (value for value in self.call.options.values() if isinstance(value, str))
            conclusive = check_values(samples(), (*(spec.dtype for spec in specs), *named))
            health.record_check((kernel, phase, self.call_class), conclusive)
            logger.debug("checked %s %s of %s; conclusive: %s", kernel.backend, phase, self._summary(), conclusive)

    def _bound_forward(self, kernel: Kernel) -> BoundForward:
        if kernel not in self._forwards:
            self._forwards[kernel] = bind_forward(self.op, kernel, self.call)
        return self._forwards[kernel]

    def _bound_backward(self, kernel: Kernel, state: Any) -> Callable[..., Any]:
        if kernel not in self._backwards:
            assert kernel.backward is not None
            self._backwards[kernel] = specialised(kernel.backward, kernel, self.call)
        backward = self._backwards[kernel]
        return functools.partial(backward, state=state) if STATE in kernel.features else backward

    def _named(self, tensors: Arguments) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in zip(self.op.inputs, tensors, strict=True) if tensor is not None}

    def _guarded_forward(self, kernel: Kernel, tensors: Arguments, grad: bool) -> tuple[dict[str, Tensor], Any]:
        with self.device.isolated(grad):
            ready = tuple([None if tensor is None else make_contiguous(tensor) for tensor in tensors])
            result, state = self._bound_forward(kernel).run(ready), None
            if STATE in kernel.features:
                if not isinstance(result, (tuple, list)) or len(result) != 2:
                    raise BadResultError("structure", "declares state, but did not return (result, state)")
                result, state = result
            outputs = check_structure(result, self.call.outputs, self.device)
            self._verify(kernel, FORWARD, lambda: self.op.sample_forward(self.call, self._named(ready), outputs))
        return outputs, state

    def _forward(self, kernel: Kernel, tensors: Arguments) -> Any:
        if self.trainable and kernel.differentiable and self._may_keep_own_graph(kernel, tensors):
            return as_result(self._guarded_forward(kernel, tensors, grad=True)[0])
        outputs, state = self._guarded_forward(kernel, tensors, grad=False)
        if not self.trainable:
            self._offer_shortcut(kernel, tensors, outputs)
            return as_result(outputs)
        known = self._named(tensors) | outputs
        trainable = {name: known[name] for name in self.trainable}
        saved = {name: known[name] for name in self._saved_names}
        return as_result(attach(outputs, trainable, saved, functools.partial(self._backward, kernel, state)))

    def _offer_shortcut(self, kernel: Kernel, tensors: Arguments, outputs: Tensors) -> None:
        strided = any(tensor is not None and not tensor.is_contiguous() for tensor in tensors)
        if strided or STATE in kernel.features or self._must_verify(kernel, FORWARD):
            return
        if (expected := private.fingerprint(as_result(outputs))) is not None:
            self.shortcut = Shortcut(kernel, self._bound_forward(kernel), self.device, expected)

    def _backward(self, forward: Kernel, state: Any, grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        op, call = self.op, self.call

        def attempt(kernel: Kernel) -> Tensors:
            result = op.run_backward(self._bound_backward(kernel, state), call, grads, saved)
            gradients = check_structure(result, self._gradient_specs, self.device)
            self._verify(kernel, BACKWARD, lambda: op.sample_backward(call, grads, saved, gradients))
            return op.input_gradients(call, gradients)

        with self.device.isolated(create_graph):
            first, spec = next(iter(call.outputs.items()))
            if first not in grads:
                grads = {first: zeros(spec.shape, spec.dtype, self.device.place), **grads}
            prepare = _differentiable_operand if create_graph else make_contiguous
            grads = {name: prepare(tensor) for name, tensor in grads.items()}
            saved = {name: prepare(tensor) for name, tensor in saved.items()}
            # Only Paddle's own ops can be differentiated again.
            kernels = fallback_kernels(op) if create_graph else self.kernels
            return self._first_success(BACKWARD, kernels, forward, attempt)

    def _may_keep_own_graph(self, kernel: Kernel, tensors: Arguments) -> bool:
        # Recompute counts the tensors that each of its two passes saves, and a trial would come in only one.
        if self.obstacle(kernel, BACKWARD, kernel) or private.saved_tensor_hooks_active():
            return False
        subject = (kernel, BACKWARD, self.call_class)
        if health.is_trusted(subject) and self.settings.verify != "always":
            return True
        if private.is_capturing_graph():
            return False
        copies = tuple(None if tensor is None else tensor.detach() for tensor in tensors)
        inputs = self._named(copies)
        for name in self.trainable:
            inputs[name].stop_gradient = False
        outputs, _ = self._guarded_forward(kernel, copies, grad=True)
        try:
            self._try_own_backward(kernel, inputs, outputs)
        except Exception as error:
            self._fail(kernel, BACKWARD, error)
            return False
        if self.settings.verify == "off":
            health.record_check(subject, conclusive=True)
        return True

    def _try_own_backward(self, kernel: Kernel, inputs: Tensors, outputs: Tensors) -> None:
        op, call = self.op, self.call
        if any(output.stop_gradient for output in outputs.values()):
            raise BadResultError("graph", "is declared differentiable, but its result is cut off from the graph")
        random = np.random.default_rng(0)  # not Paddle's generator, whose sequence belongs to the user
        grads = {
            name: from_values(random.standard_normal(spec.shape, np.float32), spec.dtype, self.device.place)
            for name, spec in call.outputs.items()
        }
        with self.device.isolated(grad=True):
            paddle.autograd.backward(list(outputs.values()), list(grads.values()))
        with self.device.isolated():
            specs = {name: call.inputs[name] for name in self.trainable}
            gradients = check_structure([inputs[name].grad for name in specs], specs, self.device)
            known = {**inputs, **outputs}
            saved = {name: make_contiguous(known[name]) for name in self._saved_names}
            self._verify(kernel, BACKWARD, lambda: op.sample_backward(call, grads, saved, gradients))


def as_result(outputs: Mapping[str, Any]) -> Any:
    values = tuple(outputs.values())
    return values if len(values) > 1 else values[0]


def _differentiable_operand(tensor: Tensor) -> Tensor:
    """On a device without kernels, Paddle's backward of a product raises if either factor is frozen."""
    tensor = make_contiguous(tensor)
    if tensor.stop_gradient and "float" in private.tensor_dtype(tensor):
        tensor = tensor.detach()
        tensor.stop_gradient = False
    return tensor
