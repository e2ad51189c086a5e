"""The way in for every op: find the plan for these arguments and run it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import paddle
from paddle import Tensor, in_dynamic_mode

from normdispatch.dispatch import gradients
from normdispatch.dispatch.arguments import SYMBOLIC, describe_call
from normdispatch.dispatch.binding import Arguments, bind_forward
from normdispatch.dispatch.cache import plan_cache, put_bounded
from normdispatch.dispatch.configuration import backend_scope, settings
from normdispatch.dispatch.contract import Call
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.empty import empty_outputs
from normdispatch.dispatch.fallbacks import fallback_kernels
from normdispatch.dispatch.health import FORWARD
from normdispatch.dispatch.notices import warn_once
from normdispatch.dispatch.op import Op
from normdispatch.dispatch.paddle_private import fingerprint, is_grad_enabled, set_frame_translator
from normdispatch.dispatch.plan import Plan, as_result
from normdispatch.dispatch.referee import Referee
from normdispatch.dispatch.registry import COMPOSED
from normdispatch.dispatch.selection import select
from normdispatch.dispatch.statistics import served_tally
from normdispatch.dispatch.tracing import call_untranslated

EMPTY = "there is nothing to compute"

# While set, it is handed each call in place of running it, with the call's plan or the reason that it has none.
interceptor: ContextVar[Callable[[Call, Device, Plan | str], Any] | None] = ContextVar("interceptor", default=None)

_current_scope = backend_scope.get
_current_interceptor = interceptor.get


def dispatch(op: Op, tensors: Arguments, options: tuple[Any, ...]) -> Any:
    """The hot path: a repeated call costs one lookup, its kernel, and a look at the result."""
    if (translator := set_frame_translator(None)) is not None:
        return call_untranslated(translator, dispatch, op, tensors, options)
    described = fingerprint(tensors)
    key = described and (
        described,
        op,
        options,
        _current_scope(),
        _current_interceptor(),
        is_grad_enabled(),
        in_dynamic_mode(),
    )
    try:
        plan = plan_cache.plans[key]
    except (KeyError, TypeError):  # the latter for an option that cannot be hashed, which the checks will name
        plan = None
    if plan is None:
        return _dispatch_new(op, tensors, options, key)
    shortcut = plan.shortcut
    if shortcut is None:
        return plan.run(tensors)
    try:
        result = shortcut.function(*shortcut.pick(tensors + shortcut.options))
    except Exception as error:
        return plan.recover(shortcut, tensors, None, error)
    if fingerprint(result) != shortcut.expected:
        return plan.recover(shortcut, tensors, result, None)
    shortcut.tally.count += 1
    return plan.with_gradient(shortcut.kernel, None, tensors, result) if plan.trainable else result


def _dispatch_new(op: Op, tensors: Arguments, options: tuple[Any, ...], key: Hashable) -> Any:
    plans = plan_cache.plans
    inputs = {name: t for name, t in zip(op.inputs, tensors, strict=True) if t is not None or name in op.required}
    call, device = describe_call(op, inputs, options)
    current = settings()
    bypass = _reason_to_bypass_kernels(call, device)
    plan = bypass or Plan(Referee(op, call, device, select(op, call, current, _current_scope()), current))
    if (intercept := _current_interceptor()) is not None:
        return intercept(call, device, plan)
    if isinstance(plan, Plan):
        if key is not None:
            put_bounded(plans, key, plan)
        return plan.run(tensors)
    served_tally(op.name, COMPOSED, FORWARD).count += 1
    if bypass is EMPTY:
        trainable = {name: inputs[name] for name, spec in call.inputs.items() if spec.needs_grad}
        return as_result(empty_outputs(call.outputs, device, trainable))
    return _run_with_paddle_autograd(op, call, device, tensors)


def _reason_to_bypass_kernels(call: Call, device: Device) -> str | None:
    if device is SYMBOLIC:
        return "traced and distributed tensors take the composed path"
    if any(0 in spec.shape for spec in call.inputs.values()):
        return EMPTY
    if call.needs_grad and not gradients.CAN_ATTACH:
        reason = f"Paddle {paddle.__version__} failed the self-test for kernels' gradients"
        warn_once("gradients", f"{reason}, so training takes the composed path")
        return reason
    return None


def _run_with_paddle_autograd(op: Op, call: Call, device: Device, tensors: Arguments) -> Tensor:
    composed, *_ = fallback_kernels(op)
    with device.isolated(is_grad_enabled()):
        return bind_forward(op, composed, call).run(tensors)
