"""Finds the faulty kernels that a script meets, by watching each call. docs/reference/commands.md has the method."""

from __future__ import annotations

import json
import math
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from normdispatch.diagnostics import notes
from normdispatch.diagnostics.cure import DISABLE, Kernels, Remedy, variables_for
from normdispatch.diagnostics.findings import MISSING, Advice, DoctorFindings, Fault, HostKernel, Sighting
from normdispatch.diagnostics.halving import Halving
from normdispatch.diagnostics.records import AVOIDED, NO_TWIN, TOO_LARGE, first_difference, first_missing
from normdispatch.diagnostics.reproducers import studied
from normdispatch.diagnostics.run import Run
from normdispatch.diagnostics.script import Script
from normdispatch.diagnostics.search import Reference, Search
from normdispatch.diagnostics.workers import Workers
from normdispatch.errors import ScriptError, SettingError, printable
from normdispatch.table import policy
from normdispatch.testing.findings import CRASH, HANG
from normdispatch.testing.machine import choose_devices

_CPU = "cpu"


class Examination:
    """`on_fault` is told of each fault as it is found. Reproducers go into `folder`."""

    def __init__(
        self, script: Script, device: str | None, folder: Path | None, on_fault: Callable[[Fault], None]
    ) -> None:
        self._script, self._asked, self._folder, self._on_fault = script, device, folder, on_fault
        self._device = device or "unknown"
        self._kernels = Kernels(_CPU, [])
        self._sightings: dict[tuple[str | None, int | None, str], Sighting] = {}
        self._fatal_calls: list[str] = []
        self._halving: Halving | None = None
        self._notes: list[str] = []

    def diagnose(self) -> DoctorFindings:
        script = self._script
        if self._asked is not None:
            self._choose_device(script.run("finding the device", mode="survey"))
            script.device = self._device
        run = self._watch_until_it_survives()
        if run.unwatched:
            return self._by_halving(run.unwatched)
        if run.failure and not run.last_call and not self._is_the_scripts_own(run):
            return self._by_halving("the script fails where no watched kernel runs")
        if not run.failure and not self._sightings:
            touched = script.devices_touched(run, needs_one=self._device != _CPU)
            if self._asked is None and self._device not in touched:
                self._device = next((it for it in touched if ":" in it), self._device)
        self._notes += script.notes_on(run)
        unseen = [] if run.failure else self._faults_of_unseen_kernels(run)
        self._notes += self._notes_on_kernels(run)
        advice = self._advice(run, unseen) if self._sightings or unseen else None
        with Workers(time_limit=script.time_limit) as workers:
            faults = [self._named(studied(it, workers, self._folder, run.versions)) for it in self._sightings.values()]
        return DoctorFindings(
            self._device, script.runs, (*faults, *unseen), advice, tuple(self._notes), True, _on_cpu(run), run.versions
        )

    def so_far(self) -> DoctorFindings:
        """Return what is known after an interruption."""
        faults = [self._named(it.fault) for it in self._sightings.values()]
        faults += self._halving.so_far().faults if self._halving else ()
        return DoctorFindings(self._device, self._script.runs, tuple(faults), None, (notes.INTERRUPTED,), False)

    def _choose_device(self, run: Run) -> None:
        if run.survey is None:
            self._script.raise_if_failed(run, "the script fails before it has imported Paddle")
            raise self._script.error("the script never touches a device: it does not import Paddle", run)
        devices, default, found = run.survey
        chosen = choose_devices(devices, self._asked)
        if self._asked is not None and len(chosen) != 1:
            raise SettingError("the doctor examines one device at a time")
        usual = default if default in devices and default != _CPU else chosen[-1]
        self._device = usual if self._asked is None else chosen[0]
        self._kernels = Kernels(self._device, found)
        self._script.variable = self._kernels.variable

    def _watch(self, purpose: str, **setup: Any) -> Run:
        watch = {"fatal_calls": self._fatal_calls, "keeps_inputs": self._folder is not None}
        setup.setdefault("on_sighting", self._add)
        return self._script.run(purpose, watch=watch, **setup)

    def _watch_until_it_survives(self) -> Run:
        """A kernel that ends a run goes to the CPU in the next. One of the CPU's own can only get scratch outputs."""
        self._choose_device(run := self._watch("watching every kernel"))
        while run.last_call and run.trouble:
            call, spelt = run.last_call.call, run.last_call.spelt_call
            name = call.pop("name")
            if any(json.loads(it)["name"] == name for it in self._fatal_calls):
                break
            status, rank = HANG if run.trouble.status == HANG else CRASH, run.ranks.get(run.last_call.pid)
            detail = run.trouble.detail if run.trouble.status == status else "a process of the script died"
            self._add(Sighting(Fault(None, status, *run.at, detail, name, call or None, rank=rank)))
            if call.get("device") == _CPU and name not in policy.SCRATCH | policy.SCRATCH_FOR_EMPTY_INPUTS:
                break
            self._fatal_calls.append(spelt)
            run = self._watch(f"the same, avoiding the fault in {printable(name)}")
        if run.last_call and run.trouble:
            run.has_failed = True
            self._notes.append("All that the script does after a fatal call that the CPU cannot take over.")
        return run

    def _add(self, sighting: Sighting) -> None:
        """The run after a crash meets the fatal call again, and knows its line and its inputs."""
        fault = replace(sighting.fault, call=_without_nan(sighting.fault.call))
        key = fault.registered_name, fault.rank, AVOIDED if fault.status in (CRASH, HANG) else fault.status
        known = self._sightings.get(key)
        if fault.status == AVOIDED and known:
            self._sightings[key] = Sighting(replace(known.fault, line=fault.line), sighting.inputs)
        elif fault.status != AVOIDED and not known:
            self._sightings[key] = sighting._replace(fault=fault)
            self._on_fault(fault)

    def _named(self, fault: Fault) -> Fault:
        return replace(fault, kernel=self._kernels.listed(fault.registered_name))

    def _is_the_scripts_own(self, run: Run) -> bool:
        """Say whether it fails on the CPU too. That ends the examination, unless faults were found on the way."""
        on_cpu = (
            run if self._device == _CPU else self._watch("on the CPU itself", device=_CPU, on_sighting=lambda it: None)
        )
        if not on_cpu.failure or not {*on_cpu.devices} <= {_CPU}:
            return False
        if not self._sightings:
            self._script.raise_if_failed(on_cpu, "the script fails on the CPU too")
        self._notes.append(f"What the script does later. On the CPU too, {on_cpu.failure.detail}.")
        return True

    def _by_halving(self, why: str) -> DoctorFindings:
        self._halving = Halving(self._script, self._asked, why)
        found = self._halving.diagnose()
        seen = [self._named(it.fault) for it in self._sightings.values()]
        others = (it for it in found.faults if it.kernel not in {it.kernel for it in seen})
        return replace(found, faults=(*seen, *others))

    def _faults_of_unseen_kernels(self, run: Run) -> list[Fault]:
        """One more run has them on the CPU. Only if that differs are they halved."""
        kernels, script = self._kernels, self._script
        unseen = kernels.groups_of(name for name, why in run.unseen.items() if why in (TOO_LARGE, NO_TWIN))
        if not (suspects := [it for it in unseen if it in kernels.movable and it not in policy.RANDOM]) or run.ranks:
            return []
        script.setup = {"watch": {"fatal_calls": self._fatal_calls, "keeps_inputs": False}}
        try:
            listed = kernels.entries(suspects)
            reference = Reference(script, listed, script.run("the kernels that cannot be watched on the CPU", listed))
            search = Search(script, kernels, suspects, [], reference.difference)
            search.runs[frozenset()] = run
            if reference.run.failure:
                return []
            if first_difference(run.records, reference.run.records):
                reference.require_repeat()
            cure = search.cure(suspects) or []
            run.unseen = {
                name: why for name, why in run.unseen.items() if not {*kernels.groups_of([name])} & {*suspects}
            }
            return [search.fault(name, cure) for name in cure]
        except ScriptError:  # The script does not repeat, so the notes name these kernels.
            return []
        finally:
            script.setup = {}

    def _notes_on_kernels(self, run: Run) -> Iterator[str]:
        for why in dict.fromkeys(run.unseen.values()):
            yield f"{why}: {', '.join(printable(name) for name, it in run.unseen.items() if it == why)}."
        if os.environ.get("NORMDISPATCH_VERIFY", "").strip().lower() != "always":
            yield notes.LARGE_REPEATS
        yield notes.CPUS_OWN if self._device == _CPU else notes.WITHOUT_A_TWIN
        yield notes.on_custom_ops(run)
        yield notes.UNUSED

    def _command(self, unseen: list[Fault]) -> str:
        """Return the line that runs the script under the guard, with the settings for what that cannot catch."""
        kernels, calls = self._kernels, map(json.loads, self._fatal_calls)
        fatal = tuple(f"device:paddle.{it['name']}" for it in calls if it["device"] != _CPU)
        moved = tuple(kernels.entries(kernels.groups_of(kernels.launched(it.kernel) for it in unseen)))
        remedies = [it for it in (Remedy(DISABLE, fatal), Remedy(str(kernels.variable), moved)) if it.entries]
        settings = variables_for(remedies, lambda name: os.environ.get(name, ""))
        words = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
        return " ".join([*words, "normdispatch run", shlex.join(map(printable, self._script.words))])

    def _advice(self, run: Run, unseen: list[Fault]) -> Advice:
        faults = [self._named(it.fault) for it in self._sightings.values()]
        names = tuple(dict.fromkeys(str(it.kernel) for it in (*faults, *unseen)))
        if run.failure:
            return Advice({}, (), names)
        script, kernels, command = self._script, self._kernels, self._command(unseen)
        groups = [kernels.groups_of([kernels.launched(name)]) for name in names]
        is_listable = all(it and it[0] in kernels.movable and it[0] not in policy.RANDOM for it in groups)
        if not is_listable or run.ranks or any(it.status == MISSING for it in faults):
            return Advice({}, (), names, command=command)
        listed = sorted(kernels.entries(it[0] for it in groups))
        # A listed kernel can lose a write through a view, so the list must give what the guarded run gave.
        stock = script.run("confirming the black list, without normdispatch", listed)
        if stock.failure or (
            not unseen and (first_difference(stock.records, run.records) or first_missing(stock.records, run.records))
        ):
            return Advice({}, (), names, (notes.listing_fails(listed),), command)
        variables = script.variables([*script.own_list, *listed])
        self._notes += [notes.own_list(*variables)] * bool(script.own_list)
        return Advice(variables, names, command=command)


def _without_nan(value: Any) -> Any:
    """JSON has no such numbers."""
    if isinstance(value, dict):
        return {key: _without_nan(it) for key, it in value.items()}
    if isinstance(value, list):
        return [_without_nan(it) for it in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _on_cpu(run: Run) -> tuple[HostKernel, ...]:
    totals: dict[str, HostKernel] = {}
    for it in run.host_kernels.values():
        so_far = totals.get(it.kernel, HostKernel(it.kernel, 0, 0, 0))
        totals[it.kernel] = HostKernel(
            it.kernel, so_far.calls + it.calls, so_far.seconds + it.seconds, so_far.bytes_copied + it.bytes_copied
        )
    return tuple(sorted(totals.values(), key=lambda it: -it.seconds))
