"""The doctor's method for what a watched run cannot see: move kernels to the CPU by the black list, and compare."""

from __future__ import annotations

import re
from collections.abc import Sequence

from normdispatch.diagnostics import notes
from normdispatch.diagnostics.cure import VIEW_KERNELS, Kernels
from normdispatch.diagnostics.findings import Advice, DoctorFindings, Fault
from normdispatch.diagnostics.records import first_difference
from normdispatch.diagnostics.run import Run
from normdispatch.diagnostics.script import Script
from normdispatch.diagnostics.search import Reference, Search
from normdispatch.errors import CURE_FOR_VIEWS, STRIDE_FLAG, ScriptError, SettingError
from normdispatch.table import policy
from normdispatch.testing.findings import HANG
from normdispatch.testing.machine import choose_devices

_CPU = "cpu"
# These write in place, but to no tensor that has views.
_OPTIMIZERS = re.compile("sgd|momentum|ada[mgd]|rmsprop|lamb|rprop|check_finite|update_loss")


class Halving:
    def __init__(self, script: Script, device: str | None, why: str) -> None:
        """`why` says why a watched run is not enough."""
        self._why = why
        self._script, self._asked, self._device = script, device, device or "unknown"
        self._search: Search | None = None  # This is the one that is under way.
        self._cured: list[Fault] = []
        self._uncured: list[Fault] = []
        self._caveats: list[str] = []
        self._notes: list[str] = []

    def diagnose(self) -> DoctorFindings:
        kernels = self._kernels = self._survey()
        if kernels.variable is None:
            raise ScriptError(f"{self._why}, and Paddle has no black list for {self._device} by which to find a fault")
        if not (reference := self._make_reference()):
            raise ScriptError(f"{self._why}, and the CPU lacks a half-precision kernel. Run the script in float32")
        traced = reference.again("checking that it repeats, and listing its kernels", mode="trace")
        # The profiler may be what failed, for example beside the script's own.
        reference.require_repeat(None if traced.failure else traced)
        # The last to run come first. In a static program, ops that follow one on the CPU stay there and seem cured.
        used = kernels.groups_of(reversed(traced.launches))

        unlisted = [name for name in kernels.movable if not self._script.lists(kernels.entries([name]))]
        random = [name for name in unlisted if name in (*policy.RANDOM, *reference.run.random)]
        suspects = [name for name in unlisted if name not in random]
        search = self._search = Search(self._script, kernels, suspects, random, reference.difference)
        if search.symptom([]):
            in_place = [it for it in suspects if traced.launches.get(it) and not _OPTIMIZERS.search(it)]
            reference, search = self._without_lost_writes(reference, search, in_place, random)
        cure = self._cure(search, used, reference, self._cured)

        if not reference.run.failure and not search.symptom(cure):
            drawing = Search(self._script, kernels, random, cure, reference.impossibility)
            if faulty := self._cure(drawing, used, reference, self._uncured):
                self._caveats.append(notes.listing_random(kernels.entries(faulty)))
        self._notes += notes.on_kernels(kernels, traced, random, search.suspects)
        return self._diagnosis(cure)

    def so_far(self) -> DoctorFindings:
        """Return what is known after an interruption."""
        faults = (*self._cured, *self._uncured, *(self._search.faults_so_far() if self._search else ()))
        return DoctorFindings(self._device, self._script.runs, faults, None, (notes.INTERRUPTED,), is_complete=False)

    def _survey(self) -> Kernels:
        run = self._script.run("finding the device", mode="survey")
        if run.survey is None:
            self._script.raise_if_failed(run, "the script fails before it has imported Paddle")
            raise self._script.error("the script never touches a device: it does not import Paddle", run)
        devices, default, found = run.survey
        accelerators = [name for name in choose_devices(devices, self._asked) if name != _CPU]
        if self._asked is not None and len(accelerators) != 1:
            raise SettingError("the doctor compares one device with the CPU; name one other than cpu")
        if not accelerators:
            raise ScriptError(f"{self._why}, and Paddle finds no device here to compare with the CPU")
        self._device = default if self._asked is None and default in devices and default != _CPU else accelerators[0]
        kernels = Kernels(self._device, found)
        self._script.device, self._script.variable = self._asked and self._device, kernels.variable
        return kernels

    def _make_reference(self) -> Reference | None:
        """Return None if the CPU lacks a half-precision kernel."""
        script, listed = self._script, self._kernels.entries(self._kernels.movable)
        run = script.run("every kernel on the CPU", listed)
        if (failure := run.failure) and failure.status != HANG and not run.lacks_half_kernel:
            # Strided kernels are chosen before the list is read. With them off in every run, the rest can be compared.
            named = re.search(f"`({'|'.join(VIEW_KERNELS)})`", failure.detail)
            if not named and not (run := script.run("checking that it fails again", listed)).failure:
                Reference(script, listed, run).require_repeat(Run(trouble=failure, has_failed=True))
            if not named:
                on_cpu = script.run("on the CPU itself", device=_CPU)
                if {*on_cpu.devices} <= {_CPU} and not on_cpu.lacks_half_kernel:
                    script.raise_if_failed(on_cpu, "the script fails on the CPU too")
            script.flags[STRIDE_FLAG] = "0"
            run = script.run("the same, without strided kernels", listed)
            self._uncured.append(Fault(named and named[1], *failure))
            self._caveats.append(CURE_FOR_VIEWS)
            self._notes.append(notes.WITHOUT_STRIDES)
        if run.lacks_half_kernel:
            script.sandbox.stop_keeping_downloads()
            return None
        if script.sandbox.has_downloads and not run.failure:
            again = script.run("the same, with its downloads in place", listed)
            # A script may keep its own results in a library's cache, and skip the work when it finds them.
            if again.records.keys() != run.records.keys() or first_difference(again.records, run.records):
                script.sandbox.stop_keeping_downloads()
        self._accept(run, "the script fails with every kernel on the CPU too")
        script.expect_pace_of(run)
        return Reference(script, listed, run)

    def _without_lost_writes(
        self, reference: Reference, search: Search, in_place: Sequence[str], random: Sequence[str]
    ) -> tuple[Reference, Search]:
        """A listed kernel writes to a copy, which the views of a tensor miss. That would make the reference wrong."""
        rest = [name for name in search.suspects if name not in in_place]
        if not search.symptom(rest):
            return reference, search
        on_cpu, unlisted = self._script.run("on the CPU itself", device=_CPU), search.runs[frozenset(rest)]
        is_comparable = {*on_cpu.devices} == {_CPU} and on_cpu.records.keys() == reference.run.records.keys()
        if is_comparable and not reference.difference(on_cpu):
            return reference, search

        self._caveats.append(notes.listing_in_place(self._kernels.entries(in_place)))
        reference = Reference(self._script, self._kernels.entries([*rest, *random]), unlisted)
        if symptom := unlisted.failure or (is_comparable and reference.difference(on_cpu)):
            self._uncured.append(Fault(None, *symptom))
        narrowed = Search(self._script, self._kernels, [] if unlisted.failure else rest, random, reference.difference)
        narrowed.runs = search.runs
        return reference, narrowed

    def _cure(self, search: Search, used: Sequence[str], reference: Reference, faults: list[Fault]) -> list[str]:
        self._search = search
        if (cure := search.cure(used)) is None:
            reference.require_repeat()
            self._uncured += search.unnamed_fault()
            self._caveats.append("A fault shows only now and then, so no kernel can be named.")
            cure = []
        faults += [search.fault(name, cure) for name in sorted(cure)]
        self._search = None
        return cure

    def _accept(self, run: Run, if_failed: str) -> None:
        """Raise unless this run can be compared with others."""
        self._script.raise_if_failed(run, if_failed)
        touched = self._script.devices_touched(run)
        if self._asked is None and self._device not in touched:
            self._device = next((name for name in touched if ":" in name), self._device)
        self._notes += self._script.notes_on(run)

    def _diagnosis(self, cure: Sequence[str]) -> DoctorFindings:
        script = self._script
        variables = script.variables([*script.own_list, *sorted(self._kernels.entries(cure))]) if cure else {}
        if cure and script.own_list:
            self._notes.append(notes.own_list(*variables))
        cured, uncured = (tuple(str(it.kernel or it.layer) for it in some) for some in (self._cured, self._uncured))
        advice = Advice(variables, cured, uncured, tuple(self._caveats)) if cured or uncured else None
        return DoctorFindings(
            self._device, script.runs, (*self._cured, *self._uncured), advice, (*self._notes, notes.halving(self._why))
        )
