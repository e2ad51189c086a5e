"""Running cases in this process: as a user's call would go, or on one backend with fallback off."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import paddle

from normdispatch.dispatch.contract import ANY_DEVICE, BACKWARD, FORWARD, HOST, Kernel, family
from normdispatch.dispatch.plan import Plan
from normdispatch.dispatch.selection import SUPPORTS_FAILED
from normdispatch.dispatch.settings import configure, scoped
from normdispatch.errors import DispatchWarning, describe_exception
from normdispatch.ops.case import MismatchError
from normdispatch.testing.findings import OK, RAISES, REFUSED, WRONG, Trial
from normdispatch.testing.machine import key_of
from normdispatch.testing.run import CaseRun
from normdispatch.testing.suites import find_case
from normdispatch.testing.survey import device_answers
from normdispatch.testing.tracing import Announce, Trace, blamed
from normdispatch.verify.guard import BadResultError
from normdispatch.verify.health import forget_health


def trials_of(name: str, place: Any, backend: str | None, announce: Announce = lambda trial: None) -> Iterator[Trial]:
    """With a backend, it alone is tested. Without, each call goes where a user's would."""
    if backend is None:
        return _trials(Trace(name, announce), place)
    return _trials_of_backend(backend, name, place, announce)


def _trials_of_backend(backend: str, name: str, place: Any, announce: Announce) -> Iterator[Trial]:
    """Each of the backend's kernels that takes the case is tried, also one that another would hide."""
    tried: set[Kernel] = set()
    with _only(backend):
        while True:
            trace, hidden, may_hide_more = Trace(name, announce, frozenset(tried)), set(), False
            for trial in _trials(trace, place, twice=True):
                steps = trace.served()
                own = {step.kernel for step in steps if _belongs(step.kernel, backend)}
                willing = [k for step in steps for _, k, refusal in step.plan.candidates if k and not refusal]
                hidden |= {kernel for kernel in willing if _belongs(kernel, backend)}
                tried |= own
                plans = [*(step.plan for step in steps), *trace.unfused]
                trial = replace(trial, served=sorted(map(key_of, own)), declined=_declined(backend, plans))
                yield _verdict(trial, backend, bool(own), [step.plan for step in steps])
                may_hide_more |= any(step.plan.op.fallbacks.steps for step in steps if step.kernel in own)
                # A kernel that raised has served no step. On a device that it broke, the next would get the blame.
                if trace.running and _belongs(trace.running, backend) and device_answers(place):
                    tried.add(trace.running)
                    may_hide_more = True
            if tried == trace.barred or (hidden <= tried and not may_hide_more):
                return


def _belongs(kernel: Kernel, backend: str) -> bool:
    return backend in (kernel.backend, family(kernel.backend))


def _declined(backend: str, plans: Sequence[Plan]) -> dict[str, str]:
    """Only the refusals of calls that a kernel declares can say why it never ran."""
    return {
        key_of(kernel): refusal
        for plan in plans
        for _, kernel, refusal in plan.candidates
        if kernel and refusal and _belongs(kernel, backend)
        if {plan.device.name, ANY_DEVICE}.intersection(kernel.devices)
        if plan.call.dtype in kernel.dtypes and plan.call.features.issubset(kernel.features)
    }


def _verdict(trial: Trial, backend: str, has_served: bool, plans: Sequence[Plan]) -> Trial:
    for _, kernel, refusal in (candidate for plan in plans for candidate in plan.candidates):
        if kernel and refusal and refusal.startswith(SUPPORTS_FAILED) and _belongs(kernel, backend):
            return blamed(replace(trial, status=RAISES, detail=refusal, error=None), kernel)
    if has_served or trial.has_failed:
        return trial
    own = [loss for loss in trial.losses if backend in (loss.backend, family(loss.backend))]
    reasons = [loss.reason for loss in sorted(own, key=lambda loss: loss.kind != "refused")]
    return replace(trial, status=REFUSED, detail=next(iter(reasons), ""), error=None)


@contextlib.contextmanager
def _only(backend: str) -> Iterator[None]:
    """A failure raises. `host` fills in for what the backend does not offer, such as a backward."""
    previous = configure(strict=True, verify="first", disable=None)
    try:
        with scoped(backends=(backend, HOST)):
            yield
    finally:
        configure(previous)


def _trials(trace: Trace, place: Any, twice: bool = False, may_rerun: bool = True) -> Iterator[Trial]:
    """`twice` adds a call on other values while the first one's results are held. By then the kernel is trusted."""
    case = find_case(trace.case)
    runs: list[CaseRun] = []
    forget_health()  # Each case is then a first call, whatever ran before it.
    for phase in (FORWARD, BACKWARD) if case.trainable else (FORWARD,):
        trace.begin(phase)
        try:
            with _traced(trace):
                runs = runs or [CaseRun(case, place, again) for again in (False, True)[: 1 + twice]]
                trace.call = str(runs[0])
                error = max(it.forward() if phase == FORWARD else it.backward() for it in runs)
                if twice:
                    runs[0].check_unchanged("a second call changed {}, which the first had returned")
        except Exception as failure:
            trial = _failed(trace, failure)
            culprit = trace.running or (_culprit(trace, place, twice) if may_rerun else None)
            yield blamed(trial, culprit) if culprit else trial
            return
        yield Trial(trace.case, phase, OK, "", error, trace.calls(), trace.losses())


def _culprit(trace: Trace, place: Any, twice: bool) -> Kernel | None:
    """Of the kernels behind a wrong result, the one without which it is right."""
    suspects = [kernel for kernel in trace.kernels() if kernel.backend != HOST]
    for kernel in suspects if len(suspects) > 1 else ():
        without = Trace(trace.case, trace.announce, {*trace.barred, kernel})
        if not any(trial.has_failed for trial in _trials(without, place, twice, may_rerun=False)):
            return kernel
    return next(iter(suspects or trace.kernels()), None)


@contextlib.contextmanager
def _traced(trace: Trace) -> Iterator[None]:
    with scoped(make_plan=trace.make_plan), warnings.catch_warnings(), paddle.enable_grad():
        warnings.simplefilter("ignore", DispatchWarning)
        yield


def _failed(trace: Trace, error: Exception) -> Trial:
    if trace.running is not None and trace.failure is not None:  # Paddle's engine has wrapped the error in another.
        error = trace.failure
    is_wrong = isinstance(error, (MismatchError, BadResultError))
    detail = str(error) if is_wrong else describe_exception(error)
    status = WRONG if is_wrong else RAISES
    return Trial(trace.case, trace.phase, status, detail, None, trace.calls(), trace.losses(), call=trace.call)
