"""For one signature of call: which kernels are still in play, when to check their values, and what a failure costs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from normdispatch.dispatch import health
from normdispatch.dispatch import paddle_private as private
from normdispatch.dispatch.configuration import Settings
from normdispatch.dispatch.contract import Call, Kernel, family
from normdispatch.dispatch.device import CPU, Device
from normdispatch.dispatch.errors import KernelError, NoKernelError, describe_exception, is_out_of_memory
from normdispatch.dispatch.guard import BadResultError, ChangedInputError, Sample, check_values
from normdispatch.dispatch.health import BACKWARD
from normdispatch.dispatch.notices import logger, warn_once
from normdispatch.dispatch.op import STATE, Op
from normdispatch.dispatch.registry import COMPOSED, HOST
from normdispatch.dispatch.selection import Candidate
from normdispatch.dispatch.statistics import count_fallback, served_tally


class Observer(Protocol):
    """Follows the kernels of each call, so that the diagnostics know who served, and who was running at a crash."""

    def admits(self, kernel: Kernel) -> bool: ...

    def on_running(self, kernel: Kernel, phase: str) -> None: ...

    def on_served(self, referee: Referee, kernel: Kernel | None, phase: str) -> None:
        """The kernel is None for an optional op that none took."""

    def on_failed(self, error: Exception) -> None: ...


observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def is_observed() -> bool:
    """The diagnostics have time for checks that a user's call has not."""
    return observer.get() is not None


class Failure(NamedTuple):
    kernel: Kernel
    error: Exception


class Referee:
    def __init__(self, op: Op, call: Call, device: Device, candidates: list[Candidate], settings: Settings) -> None:
        self.op, self.call, self.device, self.candidates, self.settings = op, call, device, candidates, settings
        inputs = [(name, spec.dtype, spec.needs_grad) for name, spec in call.inputs.items()]
        # Text, because a string is hashed only once.
        self._class = f"{device} {inputs} {op.call_class(call)}"

    def obstacle(self, kernel: Kernel, phase: str, forward_kernel: Kernel | None = None) -> str | None:
        """Why a kernel that was selected cannot run this phase now."""
        if self.leaves_to_steps(kernel.backend, phase):
            return "the op's separate steps serve in its place"
        if phase == BACKWARD and kernel.backward is None and not (kernel.differentiable and kernel is forward_kernel):
            return "has no backward"
        if phase == BACKWARD and STATE in kernel.features and kernel is not forward_kernel:
            return "its backward needs the state of its own forward"
        reason = self.failure(kernel, phase)
        return reason and f"quarantined for calls like this one: {reason}"

    def leaves_to_steps(self, backend: str, phase: str) -> bool:
        """The fallbacks have no fused forward to offer."""
        return phase != BACKWARD and bool(self.op.fuses) and family(backend) in (COMPOSED, HOST)

    def failure(self, kernel: Kernel, phase: str) -> str | None:
        return health.quarantine_reason((kernel, phase, self._class))

    def first_success(
        self,
        phase: str,
        kernels: Iterable[Kernel],
        forward_kernel: Kernel | None,
        attempt: Callable[[Kernel], Any],
        failure: Failure | None = None,
    ) -> Any:
        """`failure` is that of a trusted kernel, which has already tried this call and been quarantined."""
        failed, last_error = ([failure.kernel], failure.error.with_traceback(None)) if failure else ([], None)
        watching = observer.get()
        for kernel in kernels:
            if self.obstacle(kernel, phase, forward_kernel) or (phase == BACKWARD and kernel.backward is None):
                continue
            if watching is not None:
                if not watching.admits(kernel):
                    continue
                watching.on_running(kernel, phase)
            if kernel.backend == HOST and self.device.name != CPU:
                message = f"{self.op.name} on {self.device} is computed on the CPU and copied back, which is slow"
                warn_once((HOST, self.op.name, self.device.name), message)
            try:
                result = attempt(kernel)
            except Exception as error:
                if kernel.backend == HOST:  # then the call is at fault, and not the kernels before
                    health.release([(other, phase, self._class) for other in failed])
                self.fail(kernel, phase, error)
                failed.append(kernel)
                last_error = error.with_traceback(None)  # its frames would keep the tensors alive
            else:
                served_tally(self.op.name, kernel.backend, phase).count += 1
                if watching is not None:
                    watching.on_served(self, kernel, phase)
                return result
        if self.op.fuses and phase != BACKWARD:
            if watching is not None:
                watching.on_served(self, None, phase)
            return None
        raise self.no_kernel(phase, forward_kernel) from last_error

    def fail(self, kernel: Kernel, phase: str, error: Exception) -> None:
        """Quarantine the kernel, and raise unless the call may move on to the next."""
        if is_out_of_memory(error) or isinstance(error, (KernelError, Warning)):
            raise error
        if (watching := observer.get()) is not None:
            watching.on_failed(error)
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

    def no_kernel(self, phase: str, forward_kernel: Kernel | None) -> NoKernelError:
        reasons = [
            f"\n  {backend}: {refusal or (kernel and self.obstacle(kernel, phase, forward_kernel or kernel))}"
            for backend, kernel, refusal in self.candidates
        ]
        return NoKernelError(f"no backend can run the {phase} of {self._summary()}:{''.join(reasons)}")

    def is_trusted(self, kernel: Kernel, phase: str) -> bool:
        """Whether no later call will have its values checked."""
        if kernel.backend == HOST or self.settings.verify == "off":
            return True
        return self.settings.verify == "first" and self.has_passed(kernel, phase)

    def has_passed(self, kernel: Kernel, phase: str) -> bool:
        return health.has_passed((kernel, phase, self._class))

    def wants_values_checked(self, kernel: Kernel, phase: str) -> bool:
        # Reading a value waits for the device, which would break a capture.
        if self.is_trusted(kernel, phase) or private.is_capturing_graph():
            return False
        return self.settings.verify == "always" or health.is_check_due((kernel, phase, self._class))

    def check_values(self, kernel: Kernel, phase: str, samples: Iterable[Sample]) -> None:
        conclusive = check_values(samples, self.op.precisions(self.call))
        health.record_check((kernel, phase, self._class), conclusive)
        logger.debug("checked %s %s of %s; conclusive: %s", kernel.backend, phase, self._summary(), conclusive)

    def _summary(self) -> str:
        shape = next(iter(self.call.inputs.values())).shape
        return f"{self.op.name} ({self.call.dtype} {list(shape)} on {self.device})"
