"""The way of every call, in both directions.

    public op -> plan (cached by signature) -> kernel -> guard -> attach gradient -> result

A plan tries its kernels in order. One that raises or fails the guard is quarantined, and the next takes the call. One
that has passed is trusted: until its next check is due, calls go straight to it, and only the structure of its result
is checked.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from paddle import Tensor, in_dynamic_mode

from normdispatch._paddle import devices
from normdispatch._paddle.devices import CPU, HAS_ACCELERATOR, Device, call_isolated, is_grad_enabled
from normdispatch._paddle.tensors import Tensors, fingerprint
from normdispatch._paddle.tracing import call_untranslated, set_frame_translator
from normdispatch.autograd.attach import BackwardFunction, attach
from normdispatch.autograd.copies import differentiable_operand, make_contiguous, off_pinned_memory
from normdispatch.autograd.empty import zero_results
from normdispatch.dispatch.arguments import check_unchanged_since_forward, describe_call
from normdispatch.dispatch.cache import plan_cache
from normdispatch.dispatch.calling import BoundBackward, BoundForward, OwnGraph, specialised, with_zero_gradients
from normdispatch.dispatch.contract import BACKWARD, COMPOSED, FORWARD, HOST, STATE, STRIDED, Call, Kernel, TensorSpec
from normdispatch.dispatch.op import Function, Op
from normdispatch.dispatch.selection import EMPTY, fallback_kernels, is_fallback, reason_to_bypass_kernels, select
from normdispatch.dispatch.settings import current_scope, scope, scoped, settings
from normdispatch.errors import KernelError, NoKernelError, describe_exception, is_out_of_memory
from normdispatch.verify import health
from normdispatch.verify.guard import (
    BadResultError,
    ChangedInputError,
    Evidence,
    check_no_alias,
    leaving_unchanged,
    readers,
)
from normdispatch.verify.health import Record, put_bounded
from normdispatch.verify.notices import logger, warn_once
from normdispatch.verify.probes import Probes
from normdispatch.verify.sampling import Sample
from normdispatch.verify.statistics import Tally, count_fallback, served_tally

Arguments = tuple[Tensor | None, ...]  # These are an op's tensors, in the order of Op.inputs.
Failure = tuple[Kernel, Exception]
Planned = TypeVar("Planned")

# A call of up to so many values is probed again while its results are too few to tell.
_SMALL_CALL, _MOST_PROBES = 1 << 16, 24

SERVED_BY_STEPS = "the op's separate steps serve in its place"

_current_scope = current_scope.get


def dispatch(op: Op, tensors: Arguments, options: tuple[Any, ...]) -> Any:
    """A repeated call costs one lookup, its kernel, and a look at the result."""
    if (translator := set_frame_translator(None)) is not None:
        return call_untranslated(translator, dispatch, op, tensors, options)
    described = fingerprint(tensors)
    key = described and (described, op, options, _current_scope(), is_grad_enabled(), in_dynamic_mode())
    try:
        plan = plan_cache.plans[key]
    except (KeyError, TypeError):  # An option that cannot be hashed raises the latter, and the checks will name it.
        plan = None
    if plan is None:
        if (moved := off_pinned_memory(tensors)) is not tensors:
            return dispatch(op, moved, options)
        plan = _new_plan(op, tensors, options, key)
    trusted = plan.trusted_forward
    if trusted is None or trusted.record.credit <= 0:
        return plan.forward(tensors)
    trusted.record.credit -= 1
    try:
        result = trusted.function(*trusted.pick(tensors + trusted.options))
        if fingerprint(result) != trusted.expected:
            result = as_result(call_isolated(plan.device, False, trusted.bound.results.named, result))
    except Exception as error:
        plan.fail(trusted.kernel, FORWARD, error)
        failure = trusted.kernel, error.with_traceback(None)
    else:
        trusted.tally.count += 1
        return plan.with_gradient(trusted.kernel, None, tensors, result) if plan.trainable else result
    return plan.forward(tensors, failure)


def _new_plan(op: Op, tensors: Arguments, options: tuple[Any, ...], key: Hashable) -> Plan:
    plans, (backends, make_plan) = plan_cache.plans, scope()
    plan: Plan = (make_plan or Plan)(op, *describe_call(op, tensors, options), backends)
    if key is not None:
        put_bounded(plans, key, plan)
    return plan


def planned(make: Callable[..., Planned], tensors: Arguments, options: tuple[Any, ...]) -> Planned:
    """`make(tensors, *options)`, which is kept among the plans. It is for a function that chooses between ops."""
    described, plans = fingerprint(tensors) if in_dynamic_mode() else None, plan_cache.plans
    key = described, make, options, tuple(map(type, options)), is_grad_enabled()
    try:
        plan: Planned = plans[key]
    except (KeyError, TypeError):  # As in `dispatch`, the latter is for the checks to name.
        plan = make(tensors, *options)
        if described is not None and all(isinstance(it, Hashable) for it in options):
            put_bounded(plans, key, plan)
    return plan


class _Trust(NamedTuple):
    kernel: Kernel
    record: Record
    tally: Tally


class _TrustedForward:
    __slots__ = ("bound", "expected", "function", "kernel", "options", "pick", "record", "tally")

    def __init__(self, trust: _Trust, bound: BoundForward, function: Function, expected: Hashable):
        self.kernel, self.record, self.tally = trust
        self.bound, self.function, self.pick, self.options = bound, function, bound.pick, bound.options
        self.expected = expected  # This is the fingerprint of a result that passed the guard.


class _TrustedBackward(NamedTuple):
    situation: Hashable  # It holds the forward kernel, and describes the gradients and the saved tensors.
    generation: int
    bound: BoundBackward
    kernel: Kernel
    record: Record
    tally: Tally


class Plan:
    """The candidates for one signature of call. `explain` and the diagnostics follow a call by overriding methods."""

    watched_values = 64  # So many values at each end of an input are watched for changes during a check.

    def __init__(self, op: Op, call: Call, device: Device, backends: tuple[str, ...] | None) -> None:
        self.op, self.call, self.device, self.settings = op, call, device, settings()
        self.trusted_forward: _TrustedForward | None = None
        self._trusted_backward: _TrustedBackward | None = None
        self._bound: dict[tuple[Kernel, str], Any] = {}
        self.trainable = [name for name, spec in call.inputs.items() if spec.needs_grad]
        self.bypass = reason_to_bypass_kernels(call, device)
        self.candidates = [] if self.bypass else select(op, call, self.settings, backends)
        self.kernels = [kernel for _, kernel, refusal in self.candidates if kernel and not refusal]
        # A step without a backward meets trainable inputs only under create_graph, where Paddle's ops must serve it.
        self._keeps_paddles_graph = bool(self.trainable) and op.backward is None and not self.bypass
        if self._keeps_paddles_graph:
            self.kernels, self.trainable = list(fallback_kernels(op)), []
        self._saved = tuple(op.backward.saved(call)) if op.backward and self.trainable else ()
        self._in_graph = [name for name, spec in call.outputs.items() if op.has_gradient(name, spec)]
        self._size = sum(spec.size for spec in call.inputs.values())
        self._later_inputs = None
        if op.backward and op.backward.later_results_of and len(self._in_graph) > 1:
            self._later_inputs = [name for name in self.trainable if name in op.backward.later_results_of]
            self._in_graph = self._in_graph if self._later_inputs else self._in_graph[:1]
        # The class is a string because Python caches a string's hash, and it is looked up on every slow call.
        inputs = [(name, spec.dtype, spec.needs_grad) for name, spec in call.inputs.items()]
        self._class = "" if self.bypass else f"{device} {inputs} {sorted(call.strided)} {op.checks.call_class(call)}"

    def forward(self, tensors: Arguments, failure: Failure | None = None) -> Any:
        """The op's result, which is one tensor or a tuple of them."""
        inputs = self.op.named(tensors)
        if self.bypass:
            return self._without_kernels(inputs)
        # If no backward will be left, it is better to say so now than after a whole forward pass.
        is_hopeless = self.trainable and self.kernels and all(self.objection(k, BACKWARD, k) for k in self.kernels)
        kernels = [] if is_hopeless else self.kernels
        kernel, result = self._first_success(FORWARD, kernels, None, failure, self._forward, inputs)
        if kernel is not None:
            return self.with_gradient(kernel, result[1], tensors, as_result(result[0]))
        if self.op.fallbacks.steps:
            return self.by_steps(inputs)
        raise self._no_kernel(BACKWARD if is_hopeless else FORWARD, None) from result

    def by_steps(self, inputs: Tensors) -> Any:
        """The last resort of a fused op is its function, which calls other ops that have plans of their own."""
        return self._bound_forward(fallback_kernels(self.op)[0]).unchecked(inputs)

    def _without_kernels(self, inputs: Tensors) -> Any:
        served_tally(self.op.name, COMPOSED, FORWARD).count += 1
        if self.bypass is EMPTY and (
            self.op.fallbacks.zeros_when_empty or not any(s.size for s in self.call.outputs.values())
        ):
            specs = {name: spec[:2] for name, spec in self.call.outputs.items()}
            return as_result(zero_results(specs, self.device, {name: inputs[name] for name in self.trainable}))
        composed = self._bound_forward(fallback_kernels(self.op)[0])
        return call_isolated(self.device, is_grad_enabled(), composed.unchecked, inputs)

    def _forward(self, kernel: Kernel, inputs: Tensors) -> tuple[dict[str, Tensor], Any]:
        as_given = self.call.strided if STRIDED in kernel.features else ()
        to_copy = [name for name, tensor in inputs.items() if not tensor.is_contiguous() and name not in as_given]
        bound, has_state = self._bound_forward(kernel), STATE in kernel.features
        arguments = kernel, inputs, to_copy
        outputs, state = call_isolated(self.device, self._keeps_paddles_graph, self._checked_forward, *arguments)
        needs_more = self._keeps_paddles_graph or (self.trainable and (has_state or kernel.differentiable))
        if not to_copy and not needs_more and (trust := self._trust(kernel, FORWARD)):
            function = functools.partial(_without_state, bound.function) if has_state else bound.function
            if HAS_ACCELERATOR or is_grad_enabled():
                function = functools.partial(call_isolated, self.device, False, function)
            expected = fingerprint(as_result(outputs))
            self.trusted_forward = _TrustedForward(trust, bound, function, expected)
        return outputs, state

    def _checked_forward(self, kernel: Kernel, inputs: Tensors, to_copy: list[str]) -> tuple[dict[str, Tensor], Any]:
        bound = self._bound_forward(kernel)
        inputs = {**inputs, **{name: make_contiguous(inputs[name]) for name in to_copy}}
        if not self._is_check_due(kernel, FORWARD):
            return bound.run(inputs, bool(self.trainable))

        def check(given: Tensors, grads: Tensors) -> tuple[Any, Iterable[Sample]]:
            run = functools.partial(bound.run, given, bool(self.trainable) and given is inputs)
            outputs, state = leaving_unchanged(given, self.watched_values, run)
            check_no_alias(given, outputs)
            return (outputs, state), self.op.checks.sample(self.call, readers(given), readers(outputs))

        result: tuple[dict[str, Tensor], Any] = self._check(kernel, FORWARD, inputs, {}, check, check)
        return result

    def with_gradient(self, kernel: Kernel, state: Any, tensors: Arguments, result: Any) -> Any:
        """The kernel's accepted result, as a function of the trainable inputs if there are any."""
        if not self.trainable or not self._in_graph:
            return result
        outputs = dict(zip(self.call.outputs, result if type(result) is tuple else (result,), strict=True))
        known = dict(zip(self.op.signature.inputs, tensors, strict=True), **outputs)
        outputs |= attach(
            {name: outputs[name] for name in self._in_graph},
            {name: known[name] for name in self.trainable},
            {name: known[name] for name in self._saved},
            functools.partial(self.backward, kernel, state),
            self._later_inputs,
        )
        return as_result(outputs)

    def backward(self, forward: Kernel, state: Any, grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        """The gradient of each trainable input."""
        return call_isolated(self.device, create_graph, self._backward, forward, state, grads, saved, create_graph)

    def _backward(self, forward: Kernel, state: Any, grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        tensors = (*grads.values(), *saved.values())
        described = fingerprint(tensors)
        lacks_graph = forward.differentiable and (state is None or state.is_used)
        situation = forward, lacks_graph, described, create_graph, *grads
        trusted, generation, failure = self._trusted_backward, plan_cache.generation, None
        if (
            trusted
            and trusted.situation == situation
            and trusted.generation == generation
            and trusted.record.credit > 0
        ):
            trusted.record.credit -= 1
            try:
                gradients = trusted.bound.run(state, grads, saved)
            except Exception as error:
                self.fail(trusted.kernel, BACKWARD, error)
                failure = trusted.kernel, error.with_traceback(None)
            else:
                trusted.tally.count += 1
                return trusted.bound.to_inputs(gradients)

        is_plain = described is not None and all(tensor.is_contiguous() for tensor in tensors)
        grads, saved = _operands(grads, saved, {**self.call.inputs, **self.call.outputs}, self.device, create_graph)
        assert self.op.backward is not None
        if self.op.backward.without_first_gradient is None:
            is_plain &= len(grads) == len(self._in_graph)
            grads = with_zero_gradients(self.op, self.call, self.device, grads)
        elif self._in_graph[0] not in grads:
            return self.op.backward.without_first_gradient(self.call, grads)
        # Only Paddle's own ops can be differentiated again.
        kernels = fallback_kernels(self.op) if create_graph else self.kernels
        if lacks_graph:  # The settings may allow only the kernel whose graph is gone.
            kernels = list(dict.fromkeys([*kernels, *fallback_kernels(self.op)]))
        owner = None if lacks_graph else forward
        arguments = forward, state, grads, saved
        kernel, result = self._first_success(BACKWARD, kernels, owner, failure, self._checked_backward, *arguments)
        if kernel is None:
            raise self._no_kernel(BACKWARD, forward) from result
        bound = self._bound_backward(kernel)
        if is_plain and not create_graph and (trust := self._trust(kernel, BACKWARD)):
            self._trusted_backward = _TrustedBackward(situation, generation, bound, *trust)
        return bound.to_inputs(result)

    def _checked_backward(self, kernel: Kernel, forward: Kernel, state: Any, grads: Tensors, saved: Tensors) -> Tensors:
        bound = self._bound_backward(kernel)
        if not self._is_check_due(kernel, BACKWARD):
            return bound.run(state, grads, saved)

        def check(saved: Tensors, grads: Tensors, state: Any = state) -> tuple[Any, Iterable[Sample]]:
            assert self.op.backward is not None
            assert self.op.backward.sample is not None
            run = functools.partial(bound.run, state, grads, saved)
            gradients = leaving_unchanged({**saved, **_as_gradients(grads)}, self.watched_values, run)
            # Paddle accumulates into a gradient in place. An incoming one is not used again, and may be passed on.
            check_no_alias(saved, _as_gradients(gradients))
            return gradients, self.op.backward.sample(self.call, readers(grads), readers(saved), readers(gradients))

        def probe(inputs: Tensors, grads: Tensors) -> tuple[Any, Iterable[Sample]]:
            outputs, state = self._bound_forward(forward).run(inputs, True)
            outputs = {name: {**inputs, **outputs}[name] for name in self._saved}
            return check(outputs, grads, state)

        gradients: Tensors = self._check(kernel, BACKWARD, saved, grads, check, probe)
        return gradients

    @functools.cached_property
    def _probes(self) -> Probes:
        precisions = *self.op.precisions_of(self.call), self.call.dtype
        return Probes(self.call.inputs, self.call.outputs, self.op.checks.masks, precisions, self.device)

    def _check(
        self, kernel: Kernel, phase: str, inputs: Tensors, grads: Tensors, check: Function, probe: Function
    ) -> Any:
        """Run a call and check its values. If they could hide a fault, only a probe with others earns trust."""
        record, precisions = self._record(kernel, phase), self.op.precisions_of(self.call)
        of_probes, is_probed = Evidence(precisions), False
        run_probe = functools.partial(call_isolated, None, False, self._probe, probe, inputs, grads)
        if not record.has_passed:
            # The probe comes first and is freed, so that its memory and the call's do not add up.
            is_probed = run_probe(of_probes, record.calls)
        result, samples = check(inputs, grads)
        evidence = Evidence(precisions).add(samples)
        is_conclusive = (of_probes if is_probed else evidence).is_conclusive
        # The probes are judged apart from the call, whose large bias or mean may swamp an error in the rest.
        needs_more = not record.calls and self._size <= _SMALL_CALL and evidence.is_scant
        for seed in range(1, _MOST_PROBES + 1) if needs_more else ():
            if not (run_probe(of_probes, seed) and of_probes.is_scant):
                break
        record.add_check(self._size, is_conclusive := is_conclusive and not self._probes.has_neutral_integers(inputs))
        logger.debug("checked %s %s of %s; conclusive: %s", kernel.backend, phase, self._summary(), is_conclusive)
        return result

    def _probe(self, probe: Function, inputs: Tensors, grads: Tensors, evidence: Evidence, seed: int) -> bool:
        """Return whether it ran. None may be needed, or valid for the op."""
        arguments = self._probes.arguments(inputs, grads, seed)
        try:
            return arguments is not None and bool(evidence.add(probe(*arguments)[1]))
        except BadResultError:
            raise
        except Exception as error:
            assert arguments is not None
            # Only a user's function may refuse values.
            if self.op.signature.find_outputs and not is_out_of_memory(error):
                try:
                    self._bound_forward(fallback_kernels(self.op)[-1]).unchecked(arguments[0])
                except Exception:
                    return False
            raise

    def _first_success(
        self,
        phase: str,
        kernels: Iterable[Kernel],
        forward: Kernel | None,
        failure: Failure | None,
        attempt: Callable[..., Any],
        *arguments: Any,
    ) -> tuple[Kernel | None, Any]:
        """The kernel that served and its result, or None and the last error. `failure` is a trusted kernel's."""
        failed, last_error = ([failure[0]], failure[1]) if failure else ([], None)
        for kernel in kernels:
            if self.objection(kernel, phase, forward):
                continue
            if kernel.backend == HOST and self.device.name != CPU:
                message = f"{self.op.name} on {self.device} is computed on the CPU and copied back, which is slow"
                warn_once((HOST, self.op.name, self.device.name), message)
            try:
                result = attempt(kernel, *arguments)
            except Exception as error:
                if kernel.backend == HOST:  # Then the call is at fault, and not the kernels before.
                    health.release([(other, phase, self._class) for other in failed])
                self.fail(kernel, phase, error)
                failed.append(kernel)
                last_error = error.with_traceback(None)  # Its frames would keep the tensors alive.
            else:
                self.tally(kernel, phase).count += 1
                return kernel, result
        return None, last_error

    def objection(self, kernel: Kernel, phase: str, forward: Kernel | None = None) -> str | None:
        """Why a kernel that was selected cannot run this phase now, after `forward` has run the other."""
        if phase == FORWARD and self.op.fallbacks.steps and is_fallback(kernel):
            return SERVED_BY_STEPS
        if phase == BACKWARD and kernel is not forward and STATE in kernel.features:
            return "its backward needs the state of its own forward"
        if phase == BACKWARD and kernel.backward is None and not (kernel.differentiable and kernel is forward):
            return "has no backward"
        reason = self.quarantine_reason(kernel, phase)
        return reason and f"quarantined for calls like this one: {reason}"

    def quarantine_reason(self, kernel: Kernel, phase: str) -> str | None:
        return health.quarantine_reason((kernel, phase, self._class))

    def fail(self, kernel: Kernel, phase: str, error: Exception) -> None:
        """Quarantine the kernel, and raise unless the call may move on to the next."""
        if is_out_of_memory(error) or isinstance(error, (KernelError, Warning)):
            raise  # Raising it by name would tie it to this frame, in a cycle that holds the tensors.
        if isinstance(error, BadResultError):
            kind, reason = error.kind, str(error)
        else:
            kind, reason = type(error).__name__, f"raised {describe_exception(error)}"
        message = f"the {kernel.backend} {phase} kernel of {self._summary()} {reason}"
        if self.settings.strict or kernel.backend == HOST:
            raise KernelError(message) from error
        health.quarantine((kernel, phase, self._class), reason)
        if isinstance(error, ChangedInputError):
            raise KernelError(f"{message}, so no other kernel can take this call over") from error
        count_fallback(self.op.name, kernel.backend, phase, kind, reason)
        cause = (self.op.name, kernel.backend, self.device.name, phase, kind)
        warn_once(cause, f"{message}. Calls like this one go to the next backend.", error)

    def tally(self, kernel: Kernel, phase: str) -> Tally:
        return served_tally(self.op.name, kernel.backend, phase)

    def kernel_function(self, kernel: Kernel, phase: str) -> Function:
        if phase == FORWARD:
            return specialised(kernel.forward, kernel, self.call)
        return OwnGraph.gradients if kernel.backward is None else specialised(kernel.backward, kernel, self.call)

    def _bound_forward(self, kernel: Kernel) -> BoundForward:
        bound: BoundForward = self._bound.get((kernel, FORWARD)) or self._bind(BoundForward, kernel, FORWARD)
        return bound

    def _bound_backward(self, kernel: Kernel) -> BoundBackward:
        bound: BoundBackward = self._bound.get((kernel, BACKWARD)) or self._bind(BoundBackward, kernel, BACKWARD)
        return bound

    def _bind(self, binder: Function, kernel: Kernel, phase: str) -> Any:
        function = call_isolated(self.device, False, self.kernel_function, kernel, phase)
        return self._bound.setdefault((kernel, phase), binder(self.op, kernel, self.call, self.device, function))

    def _record(self, kernel: Kernel, phase: str) -> Record:
        return health.record_of((kernel, phase, self._class))

    def _is_never_checked(self, kernel: Kernel, phase: str) -> bool:
        is_done = self.settings.verify == "first" and self._record(kernel, phase).has_passed
        return kernel.backend == HOST or self.settings.verify == "off" or is_done

    def _trust(self, kernel: Kernel, phase: str) -> _Trust | None:
        """It is None if the next call will be checked whatever its record says."""
        if self._is_never_checked(kernel, phase):
            (record := Record()).credit = sys.maxsize
        elif self.settings.verify == "always" or not (record := self._record(kernel, phase)).has_passed:
            return None
        return _Trust(kernel, record, self.tally(kernel, phase))

    def _is_check_due(self, kernel: Kernel, phase: str) -> bool:
        if self._is_never_checked(kernel, phase):
            return False
        record = self._record(kernel, phase)
        if not devices.is_capturing_graph():  # Reading a value waits for the device, which would break a capture.
            return record.is_check_due(self._size) or self.settings.verify == "always"
        if not record.calls:
            raise KernelError(f"{self._summary()} cannot be checked while a graph is captured; run it once before")
        return False

    def _no_kernel(self, phase: str, forward: Kernel | None) -> NoKernelError:
        reasons = [
            f"\n  {backend}: {refusal or (kernel and self.objection(kernel, phase, forward or kernel))}"
            for backend, kernel, refusal in self.candidates
        ]
        return NoKernelError(f"no backend can run the {phase} of {self._summary()}:{''.join(reasons)}")

    def _summary(self) -> str:
        shape = next(iter(self.call.inputs.values())).shape
        return f"{self.op.name} ({self.call.dtype} {list(shape)} on {self.device})"


def backward_by_steps(function: BackwardFunction, specs: Mapping[str, TensorSpec], device: Device) -> BackwardFunction:
    """Make a function that calls other ops into a backward. They choose among the backends that forward could."""
    forward_scope = scope()._asdict()

    def run(grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        with scoped(**forward_scope):
            return function(*_operands(grads, saved, specs, device, create_graph), create_graph)

    return lambda grads, saved, create_graph: call_isolated(device, create_graph, run, grads, saved, create_graph)


def _operands(
    grads: Tensors, saved: Tensors, specs: Mapping[str, TensorSpec], device: Device, create_graph: bool
) -> tuple[Tensors, Tensors]:
    check_unchanged_since_forward(saved, specs, device)
    prepare = differentiable_operand if create_graph else make_contiguous
    return {name: prepare(it) for name, it in grads.items()}, {name: prepare(it) for name, it in saved.items()}


def _without_state(function: Function, *arguments: Any) -> Any:
    result, _ = function(*arguments)
    return result


def _as_gradients(grads: Tensors) -> dict[str, Tensor]:
    return {f"the gradient of {name}": grad for name, grad in grads.items()}


def as_result(outputs: Mapping[str, Any]) -> Any:
    values = tuple(outputs.values())
    return values if len(values) > 1 else values[0]
