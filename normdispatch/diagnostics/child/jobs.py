"""What a worker is asked about the machine, and its runs of the cases."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from normdispatch._paddle.devices import CPU
from normdispatch._paddle.kernels import kernels_by_device, launched_name
from normdispatch._paddle.symbols import IS_KNOWN_RELEASE
from normdispatch.diagnostics.child.worker import note, retire_after_this_job
from normdispatch.diagnostics.cure import DeviceKernel
from normdispatch.table.entries import table
from normdispatch.testing.machine import Machine, device_type
from normdispatch.testing.suites import Catalogue
from normdispatch.testing.survey import device_answers, loaded_catalogue, places, survey
from normdispatch.testing.trials import trials_of


def survey_machine() -> tuple[Machine, Catalogue]:
    note("listing the devices")
    return survey(), loaded_catalogue()


def open_devices(devices: Sequence[str]) -> bool:
    return all(device_answers(places()[device]) for device in devices)


def device_kernels(*devices: str) -> list[DeviceKernel]:
    kernels = kernels_by_device()
    names = {name for device in devices for name in kernels.get(device_type(device), ())}
    return [DeviceKernel(name, launched_name(name), name in kernels[CPU]) for name in sorted(names)]


def wrong_signatures(device: str) -> list[str] | None:
    """Only a plug-in is built apart from Paddle. It is None without our module."""
    if not isinstance(places()[device], paddle.CustomPlace):
        return []
    if not IS_KNOWN_RELEASE or isinstance(kernels := table(), str):
        return None
    return kernels.rules.wrong_signatures(kernels.devices[places()[device].get_device_type()])


def run_cases(device: str, names: Sequence[str], backend: str | None) -> None:
    """Each trial goes to the parent as a note, so that a crash does not take it along."""
    place = places()[device]
    for name in names:
        for trial in trials_of(name, place, backend, note):
            note(trial)
        if not device_answers(place):
            retire_after_this_job()
            return
