"""Runs a script with different black lists until the faulty kernels are known. docs/doctor.md has the method."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from normdispatch.diagnostics.advice import STRIDE_FLAG
from normdispatch.diagnostics.audit import black_list_variable
from normdispatch.diagnostics.children import HANG
from normdispatch.diagnostics.doctor.diagnosis import Diagnosis, Fault
from normdispatch.diagnostics.doctor.records import READ, Symptom, first_difference
from normdispatch.diagnostics.doctor.script import ONE_RANK, Run, checked_words, run_script
from normdispatch.diagnostics.doctor.search import needed
from normdispatch.diagnostics.findings import WRONG, Advice
from normdispatch.diagnostics.machine import choose_devices
from normdispatch.diagnostics.terminal import announcing_runs
from normdispatch.dispatch.contract import FORWARD
from normdispatch.errors import ScriptError, SettingError, printable

_WARNING = (
    "The script will run many times. Each run ends before paddle.save or jit.save writes, but anything else that it "
    "does is repeated."
)

_CPU = "cpu"
# These draw other numbers on a device than on the CPU. A gradient that reads a mask goes with its forward.
_RANDOM = frozenset(
    f"{name}{suffix}"
    for name in """bernoulli binomial class_center_sample dirichlet dropout dropout_nd exponential fused_dropout_add
    gaussian_inplace gaussian_random gumbel_softmax multinomial poisson randint random randperm rrelu shuffle_batch
    standard_gamma top_p_sampling truncated_gaussian_random uniform_random uniform_random_batch_size_like
    uniform_random_inplace""".split()  # noqa: SIM905
    for suffix in ("", "_grad")
)
# Nothing is known yet of how long the script takes, and the CPU may be slow at it.
_FIRST_RUNS_PATIENCE = 20
_SLOWEST_DEVICE = 5

_WHAT_WORKS = (
    "Each layer was compared with a float32 copy of itself on the CPU instead. That names layers and not kernels, and "
    "leaves the optimizer unchecked. To cure a norm or attention, use nd.patch(model), or normdispatch's own op or "
    "layer where patch leaves yours alone. For any other op, use nd.op."
)
_NOT_REPEATABLE = (
    "the script is not repeatable: {0.layer} differed between two runs on the CPU ({0.detail}). The doctor seeds "
    "Paddle, random and numpy.random. Give a fixed seed to any other generator, such as numpy.random.default_rng(), "
    "and keep the clock, the order of threads and files that the script writes out of its data"
)


def examine(words: Sequence[object], device: str | None, steps: int, time_limit: float) -> Diagnosis:
    """`words` are what would follow `python`."""
    texts = checked_words(words)
    with announcing_runs(_WARNING) as on_run:
        return _Examination(texts, steps, time_limit, on_run).diagnose(device)


class _Examination:
    def __init__(self, words: Sequence[str], steps: int, time_limit: float, on_run: Callable[[int, str], None]) -> None:
        self._words, self._time_limit, self._on_run = words, time_limit, on_run
        self._setup: dict[str, Any] = {"mode": "record", "device": None, "steps": steps}
        self._patience, self._count = time_limit * _FIRST_RUNS_PATIENCE, 0
        self._notes: list[str] = []
        self._trials: dict[frozenset[str], Run] = {}
        self._own: dict[str, None] = {}  # The script or a library lists these kernels itself.
        self._handled_error: str | None = None

    def diagnose(self, device: str | None) -> Diagnosis:
        kernels = self._survey(device)
        self._variable = black_list_variable(self._device)
        if self._variable is None:
            return self._replay(f"Paddle has no black list for {self._device}.")
        self._kept = [name for name in [*os.environ.get(self._variable, "").split(","), *self._own] if name]
        self._random = sorted(kernels.keys() & _RANDOM - {*self._kept})
        self._all = [name for name in kernels if name not in (*self._random, *self._kept)]

        reference = self._trial(self._all, "every kernel on the CPU")
        if reference.failure and reference.failure.status != HANG and not _is_half_missing(reference):
            # Strided kernels are chosen before the list is read, so the search treats their flag as one more name.
            self._all.insert(0, STRIDE_FLAG)
            reference = self._trial(self._all, "the same, without strided kernels")
        if _is_half_missing(reference):
            return self._replay(
                "The CPU lacks a half-precision kernel that the script needs, so the black list can neither cure it "
                "nor give a reference. Run the script in float32 to find and cure the kernels that are wrong there too."
            )
        self._accept(reference, "the script fails with every kernel on the CPU too")
        self._reference, self._patience = reference, self._time_limit + _SLOWEST_DEVICE * reference.longest_silence

        names = [] if self._cures([]) else needed(self._suspects(kernels), self._cures)
        faults = [_fault(name, self._symptom([it for it in names if it != name])) for name in names]
        return self._confirmed(names, faults)

    def _survey(self, device: str | None) -> dict[str, str]:
        run = self._run("finding the device", {}, mode="survey")
        if run.survey is None:
            _raise_if_failed(run, "the script fails before it has imported Paddle")
            raise ScriptError("the script never touches a device: it does not import Paddle")
        devices, default, kernels = run.survey
        accelerators = [name for name in choose_devices(devices, device) if name != _CPU]
        if device is not None and len(accelerators) != 1:
            raise SettingError("the doctor compares one device with the CPU; name one other than cpu")
        if not accelerators:
            raise ScriptError("the script never touches a device: Paddle finds none but the CPU here")
        self._device: str = default if device is None and default in devices and default != _CPU else accelerators[0]
        self._setup["device"] = device and self._device
        return dict(kernels)

    def _accept(self, run: Run, if_failed: str) -> None:
        """Raise unless this run can be compared with others."""
        _raise_if_failed(run, if_failed)
        touched = [name for name in run.devices if name != _CPU]
        if run.records and not touched:
            raise ScriptError("the script never touches the device: it ran on the CPU alone")
        if not run.records:
            ended = f"it was ended {run.ending}, and by then " if run.ending else ""
            raise ScriptError(
                f"the script produces nothing to compare: {ended}it had called no layer, predictor or executor that "
                "the CPU can run, and read no tensor"
            )
        if self._setup["device"] is None and self._device not in touched:
            self._device = next((name for name in touched if ":" in name), self._device)
        if run.ending:
            self._notes.append(f"Each run was ended {run.ending}. What the script does later was not checked.")

    def _run(self, purpose: str, variables: dict[str, str], **setup: Any) -> Run:
        self._count += 1
        self._on_run(self._count, purpose)
        run = run_script(self._words, self._setup | setup, variables, self._patience)
        self._own |= dict.fromkeys(re.findall(r"\w+", run.own_list or ""))
        # A script may save while it handles an error. That is a fault only if the reference did not meet it too.
        if run.ending and not self._trials:
            self._handled_error = run.error
        if run.ending and run.error and run.error == self._handled_error:
            run.failure = None
        return run

    def _variables(self, names: Sequence[str]) -> dict[str, str]:
        listed = ",".join(dict.fromkeys([*self._kept, *sorted(set(names) - {STRIDE_FLAG})]))
        flags = {STRIDE_FLAG: "0"} if STRIDE_FLAG in names else {}
        return ({str(self._variable): listed} if listed else {}) | flags

    def _trial(self, names: Sequence[str], purpose: str = "", random: Sequence[str] | None = None) -> Run:
        """Random kernels are on the CPU unless `random` says which are."""
        listed = frozenset([*names, *(self._random if random is None else random)])
        if listed not in self._trials:
            few = ", ".join(names) if len(names) < 4 else f"{len(names)} kernels"
            purpose = purpose or (f"{few} on the CPU" if names else f"as it is, on {self._device}")
            self._trials[listed] = self._run(purpose, self._variables(list(listed)))
        return self._trials[listed]

    def _reference_again(self, purpose: str, **setup: Any) -> Run:
        return self._run(purpose, self._variables([*self._all, *self._random]), **setup)

    @functools.cached_property
    def _nudged_runs(self) -> list[Run] | None:
        """They are made when values first differ. None means that values cannot be compared."""
        again = self._reference_again("checking that it is repeatable")
        outputs = {key: it for key, it in again.records.items() if key.phase == FORWARD}
        if symptom := again.failure or first_difference(outputs, self._reference.records):
            if not self._trial([]).failure:
                raise ScriptError(_NOT_REPEATABLE.format(symptom))
            self._notes.append(f"Values were not compared, because {_NOT_REPEATABLE.format(symptom)}.")
            return None
        return [self._reference_again("measuring how far rounding moves it", nudge=sign) for sign in (1, -1)]

    def _symptom(self, names: Sequence[str]) -> Symptom | None:
        run, reference = self._trial(names), self._reference.records
        missing = [] if run.failure else [key for key in reference if key not in run.records and key.kind != READ]
        if (not missing and not first_difference(run.records, reference)) or self._nudged_runs is None:
            return run.failure
        nudged = [it.records for it in self._nudged_runs]
        missed = (key for key in missing if all(key in it for it in nudged))
        unreached = (
            Symptom(WRONG, key.layer, key.phase, "the script took another way, and never got here") for key in missed
        )
        return first_difference(run.records, reference, nudged) or run.failure or next(unreached, None)

    def _cures(self, names: Sequence[str]) -> bool:
        return self._symptom(names) is None

    def _suspects(self, kernels: dict[str, str]) -> list[str]:
        """The last to run come first. In a static program, ops that follow one on the CPU stay there and seem cured."""
        order = self._reference_again("listing the kernels that it uses", mode="trace").launched
        used = [name for name in self._all if name == STRIDE_FLAG]
        used += [name for launched in reversed(order) for name in self._all if kernels.get(name) == launched]
        return used if self._cures(used) else list(dict.fromkeys([*used, *self._all]))

    def _confirmed(self, names: list[str], faults: list[Fault]) -> Diagnosis:
        def failure(random: Sequence[str]) -> Symptom | None:
            """Random kernels give other values on the device, so only a failure counts against them."""
            return self._trial(names, "random kernels on the device", random).failure

        if self._random and failure([]):
            random = needed(self._random, lambda listed: not failure(listed))
            faults += [_fault(name, failure([it for it in random if it != name])) for name in random]
            names = [*names, *random]
        if not faults:
            return self._diagnosis([], None)

        del self._trials[frozenset([*names, *self._random])]
        self._trial(names, "confirming the cure")
        if not self._cures(names):
            self._notes.append("The cure did not hold in a new process, so some fault shows only now and then.")
            return self._diagnosis(faults, Advice({}, (), tuple(sorted(names))))
        if self._own:
            self._kept += self._own
            self._notes.append(
                f"The script or a library sets {self._variable} itself, which may override an export. "
                "Put the value below there."
            )
        return self._diagnosis(faults, Advice(self._variables(names), tuple(sorted(names))))

    def _replay(self, why: str) -> Diagnosis:
        run = self._run("comparing each layer with the CPU", {}, mode="replay")
        symptoms = list(run.symptoms.values())
        if run.failure and run.error is None and run.at[0]:
            symptoms.append(run.failure)
        if not symptoms:
            self._accept(run, "the script fails, and no layer of it does better on the CPU")
        self._notes.insert(0, f"{why} {_WHAT_WORKS}")
        if run.unchecked:
            self._notes.append(f"The CPU could not run {printable(', '.join(run.unchecked))}.")
        uncured = tuple(str(it.layer) for it in symptoms)
        return self._diagnosis([Fault(None, *it) for it in symptoms], Advice({}, (), uncured) if symptoms else None)

    def _diagnosis(self, faults: Sequence[Fault], advice: Advice | None) -> Diagnosis:
        return Diagnosis(self._device, self._count, tuple(faults), advice, tuple(self._notes))


def _raise_if_failed(run: Run, what_failed: str) -> None:
    if run.ending == ONE_RANK:
        raise ScriptError(ONE_RANK)
    if run.failure:
        hint = ". Raise --time-limit if it needs longer" if run.failure.status == HANG else ""
        raise ScriptError(f"{what_failed}: {run.failure.detail}{hint}{run.output}")


def _fault(kernel: str, symptom: Symptom | None) -> Fault:
    assert symptom is not None  # Each name is needed.
    return Fault(kernel, *symptom)


def _is_half_missing(run: Run) -> bool:
    error = (run.error or "").lower()
    return "kernel" in error and "registered" in error and "float16" in error
