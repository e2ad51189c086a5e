"""Halving the kernels of a script's runs until the faulty ones are known."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

from normdispatch.cure_search import find_cure
from normdispatch.diagnostics.cure import Kernels
from normdispatch.diagnostics.findings import Fault
from normdispatch.diagnostics.records import Records, Symptom, first_difference, first_impossible, first_missing
from normdispatch.diagnostics.run import Run
from normdispatch.diagnostics.script import Script
from normdispatch.dispatch.contract import BACKWARD
from normdispatch.errors import ScriptError

_NOT_REPEATABLE = (
    "the script is not repeatable, so no kernel can be blamed. In another run on the CPU, {}. The doctor seeds Paddle, "
    "random and numpy.random, and restores the files. Give a fixed seed to any other generator, such as "
    "numpy.random.default_rng(), and keep the clock, the network and the order of threads out of its data"
)


class Reference:
    """A run that others are compared with. `listed` was its black list."""

    def __init__(self, script: Script, listed: Sequence[str], run: Run) -> None:
        self.run, self.again = run, functools.partial(script.run, listed=listed)

    def require_repeat(self, run: Run | None = None) -> None:
        """A difference from a reference that does not repeat would say nothing of the device."""
        run, records = run or self.again("checking that it repeats"), self.run.records
        if it := run.failure or first_difference(run.records, records) or first_missing(run.records, records):
            raise ScriptError(_NOT_REPEATABLE.format(it.detail + (f" ({it.layer})" if it.layer else "")))

    def difference(self, run: Run) -> Symptom | None:
        records = self.run.records
        if not first_difference(run.records, records) and (run.failure or not first_missing(run.records, records)):
            return run.failure
        missing = first_missing(run.records, records, self._nudged)
        return (
            first_difference(run.records, records, self._nudged)
            or run.failure
            or (missing and (run.trouble or missing))
        )

    def impossibility(self, run: Run) -> Symptom | None:
        """This judges a run that drew other random numbers."""
        is_short = run.trouble != self.run.trouble and first_missing(run.records, self.run.records)
        return first_impossible(run.records, self.run.records) or (run.trouble if is_short else run.failure)

    @functools.cached_property
    def _nudged(self) -> list[Records]:
        return [self.again("measuring how far rounding moves it", nudge=sign).records for sign in (1, -1)]


class Search:
    """With all `suspects` on the CPU, `judge` finds nothing. The kernels `beside` them are there in every run."""

    def __init__(
        self,
        script: Script,
        kernels: Kernels,
        suspects: Sequence[str],
        beside: Sequence[str],
        judge: Callable[[Run], Symptom | None],
    ) -> None:
        self._script, self._kernels, self._beside, self._judge = script, kernels, beside, judge
        self.suspects = list(suspects)
        self.runs: dict[frozenset[str], Run] = {}
        self._symptoms: dict[frozenset[str], Symptom | None] = {frozenset(suspects): None}

    def symptom(self, moved: Collection[str]) -> Symptom | None:
        """Return what is wrong with these kernels on the CPU."""
        if (key := frozenset(moved)) not in self._symptoms:
            few = ", ".join(map(self._kernels.name, moved)) if len(key) < 4 else f"{len(key)} kernels"
            self.runs[key] = self.runs.get(key) or self._run(f"{few} on the CPU" if key else "on the device", key)
            self._symptoms[key] = self._judge(self.runs[key])
        return self._symptoms[key]

    def cure(self, used: Sequence[str]) -> list[str] | None:
        """Return the kernels to move, with the `used` ones tried first, or None if the runs contradict each other."""

        def propose(tried: list[str]) -> list[str]:
            likely = [name for name in used if name in self.suspects and name not in tried]
            return (likely or self.suspects) if self.symptom(tried) else []

        moved = find_cure(propose, lambda some: not self.symptom(some))
        # Each fault must show twice, and the cure must work twice.
        for name in moved:
            times = sum(bool(symptom) and name not in key for key, symptom in self._symptoms.items())
            if times < 2 and not self._judge(self._run("checking that the fault repeats", {*moved} - {name})):
                return None
        return None if moved and self._judge(self._run("confirming the cure", moved)) else moved

    def fault(self, name: str, cure: Collection[str]) -> Fault:
        others = {*cure} - {name}
        symptom, forward, gradient = self.symptom(others), self._kernels.name(name), self._kernels.name(name, True)
        assert symptom is not None  # Each kernel of a cure is needed.
        # A backward runs forward kernels too.
        is_gradient = symptom.phase == BACKWARD and forward != gradient
        if is_gradient and self._judge(self._run(f"{forward} alone on the CPU", others, forward, name)):
            return Fault(gradient, *symptom)
        return Fault(forward, *symptom)

    def faults_so_far(self) -> list[Fault]:
        """A kernel is faulty if moving just it has made the difference."""
        cures = [key for key, symptom in self._symptoms.items() if not symptom]
        proven = {name: it for key in cures for name in key if (it := self._symptoms.get(key - {name}))}
        faults = [Fault(self._kernels.name(name, it.phase == BACKWARD), *it) for name, it in proven.items()]
        return faults or self.unnamed_fault()

    def unnamed_fault(self) -> list[Fault]:
        return [Fault(None, *it) for it in self._symptoms.values() if it][:1]

    def _run(self, purpose: str, moved: Collection[str], *entries: str) -> Run:
        return self._script.run(purpose, [*self._kernels.entries([*moved, *self._beside]), *entries])
