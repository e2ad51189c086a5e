"""Running cases in this process: as a user's call would go, or on one backend with fallback off."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import paddle

from normdispatch.diagnostics.findings import OK, RAISES, WRONG
from normdispatch.diagnostics.probes.survey import device_answers, places
from normdispatch.diagnostics.probes.tracing import Trace
from normdispatch.diagnostics.trials import REFUSED, Trial
from normdispatch.diagnostics.worker import note, retire_after_this_job
from normdispatch.dispatch.configuration import configure, resumed_scope
from normdispatch.dispatch.contract import Kernel, family
from normdispatch.dispatch.errors import DispatchWarning, describe_exception
from normdispatch.dispatch.guard import BadResultError
from normdispatch.dispatch.health import BACKWARD, FORWARD, forget_health
from normdispatch.dispatch.op import OPS
from normdispatch.dispatch.referee import Referee, observer
from normdispatch.dispatch.registry import HOST
from normdispatch.dispatch.selection import SUPPORTS_FAILED
from normdispatch.ops.case import MismatchError
from normdispatch.ops.examination import Examination
from normdispatch.ops.suites import CASES, SUITES


def run_cases(device: str, names: Sequence[str], backend: str | None) -> None:
    """A child's job. Each trial goes to the parent as a note, so that a crash does not take it along."""
    place = places()[device]
    for name in names:
        for trial in _trials(Trace(name), place) if backend is None else trials_of_backend(backend, name, place):
            note(("trial", asdict(trial)))
        if not device_answers(place):
            retire_after_this_job()
            return


def trials_of_backend(backend: str, name: str, place: Any) -> Iterator[Trial]:
    """Each of the backend's kernels that takes the case is tried, also one that another would hide."""
    tried: set[Kernel] = set()
    twice = CASES[name].name in SUITES[CASES[name].op].in_report
    with _only(backend):
        while True:
            trace, hidden = Trace(name, frozenset(tried)), set()
            for trial in _trials(trace, place, twice):
                steps = trace.served()
                own = {step.kernel for step in steps if _belongs(step.kernel, backend)}
                willing = [k for step in steps for _, k, refusal in step.referee.candidates if k and not refusal]
                hidden |= {kernel for kernel in willing if _belongs(kernel, backend)}
                tried |= own
                yield _verdict(trial, backend, bool(own), [step.referee for step in steps])
            hides_steps = any(OPS[kernel.op].fuses for kernel in tried - set(trace.barred))
            if tried == trace.barred or (hidden <= tried and not hides_steps):
                return


def _belongs(kernel: Kernel, backend: str) -> bool:
    return backend in (kernel.backend, family(kernel.backend))


def _verdict(trial: Trial, backend: str, has_served: bool, referees: Sequence[Referee]) -> Trial:
    for _, kernel, refusal in (candidate for referee in referees for candidate in referee.candidates):
        if kernel and refusal and refusal.startswith(SUPPORTS_FAILED) and _belongs(kernel, backend):
            return replace(trial, status=RAISES, detail=refusal, error=None, backend=kernel.backend, op=kernel.op)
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
        with resumed_scope((backend, HOST)):
            yield
    finally:
        configure(previous)


def _trials(trace: Trace, place: Any, twice: bool = False, may_rerun: bool = True) -> Iterator[Trial]:
    """`twice` adds a second call on other values, while the first one's results and saved state are held."""
    case = CASES[trace.case]
    examinations: list[Examination] = []
    forget_health()  # so that each case is a first call, whatever ran before it
    for phase in (FORWARD, BACKWARD) if case.trainable else (FORWARD,):
        trace.begin(phase)
        try:
            with _observed(trace):
                examinations = examinations or [Examination(case, place, again) for again in (False, True)[: 1 + twice]]
                error = max(it.forward() if phase == FORWARD else it.backward() for it in examinations)
                if twice:
                    examinations[0].check_unchanged("a second call changed {}, which the first had returned")
        except Exception as failure:
            trial = _failed(trace, failure)
            culprit = trace.running or (_culprit(trace, place, twice) if may_rerun else None)
            yield replace(trial, backend=culprit.backend, op=culprit.op) if culprit else trial
            return
        yield Trial(trace.case, phase, OK, "", error, trace.calls(), trace.losses())


def _culprit(trace: Trace, place: Any, twice: bool) -> Kernel | None:
    """Of the kernels behind a wrong result, the one without which it is right."""
    suspects = [kernel for kernel in trace.kernels() if kernel.backend != HOST]
    for kernel in suspects if len(suspects) > 1 else ():
        without = Trace(trace.case, {*trace.barred, kernel})
        if not any(trial.has_failed for trial in _trials(without, place, twice, may_rerun=False)):
            return kernel
    return next(iter(suspects or trace.kernels()), None)


@contextlib.contextmanager
def _observed(trace: Trace) -> Iterator[None]:
    token = observer.set(trace)
    try:
        with warnings.catch_warnings(), paddle.enable_grad():
            warnings.simplefilter("ignore", DispatchWarning)
            yield
    finally:
        observer.reset(token)


def _failed(trace: Trace, error: Exception) -> Trial:
    if trace.running is not None and trace.failure is not None:  # Paddle's engine has rewrapped the error
        error = trace.failure
    is_wrong = isinstance(error, (MismatchError, BadResultError))
    detail = str(error) if is_wrong else describe_exception(error)
    status = WRONG if is_wrong else RAISES
    return Trial(trace.case, trace.running_phase, status, detail, None, trace.calls(), trace.losses())
