"""For a vendor: where a fault begins, and a script that shows it."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import os
import pprint
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from normdispatch.diagnostics.findings import MISSING, Fault, Sighting
from normdispatch.diagnostics.process import Process
from normdispatch.diagnostics.workers import CHILD, SECONDS_TO_START, Job, Workers
from normdispatch.errors import SettingError, describe_exception
from normdispatch.table import policy
from normdispatch.testing.findings import HANG, OK
from normdispatch.verify.tolerances import tolerance

Call = dict[str, Any]
Shape = list[int]

_SOURCE = Path(__file__).with_name("reproduce.py")
_CPU_HAS_RUN = "The CPU has run the call."  # reproduce.py prints this, and importing it here would start Paddle.
_RANKS = range(6)


def folder_to_save_in(name: str | os.PathLike[str] | None) -> Path | None:
    """It is made at once, so that a bad name costs no runs."""
    if name is None:
        return None
    try:
        (folder := Path(name).expanduser().absolute()).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SettingError(f"cannot save there: {describe_exception(error)}") from None
    if not os.access(folder, os.W_OK):
        raise SettingError(f"cannot save there: {folder} is not writable")
    return folder


def studied(sighting: Sighting, workers: Workers, folder: Path | None, versions: Mapping[str, str]) -> Fault:
    """Return the fault with its onset, and with its reproducer if there is a folder for that."""
    fault = sighting.fault
    if fault.call is None or "inputs" not in fault.call or (fault.status in (MISSING, HANG) and folder is None):
        return fault
    call = _call_of(fault, workers.time_limit)

    def status_of(call: Call) -> str | None:
        """It is None if the CPU does not take the call."""
        (outcome,) = workers.run(f"trying {call['name']}", [Job(f"{CHILD}.probes:probe", [call])])
        return str(outcome.failure or outcome.value) if outcome.notes else None

    tries = ((it, status_of(it)) for it in (call | {"values": kind} for kind in ("normal", "positive")))
    made_up, status = next((it for it in tries if it[1] not in (None, OK)), (None, None))
    if made_up and fault.status not in (MISSING, HANG):  # Each try of a hang would cost the whole time limit.
        fault = replace(
            fault, onset=_onset(made_up, lambda it: None if (found := status_of(it)) is None else found == status)
        )
    if folder is None or not (made_up or sighting.inputs):
        return fault
    path = _new_file(folder, f"{call['name']}_{fault.status}")
    if not made_up:
        np.savez(path.with_suffix(".npz"), *(np.frombuffer(it, np.uint8) for it in sighting.inputs))
    path.write_text(_script(made_up or call | {"values": path.with_suffix(".npz").name}, fault, versions))
    if _fails_on_the_device(path, workers):
        return replace(fault, reproducer=str(path), has_your_tensors=not made_up)
    for file in path, path.with_suffix(".npz"):
        file.unlink(missing_ok=True)
    return fault


def _call_of(fault: Fault, time_limit: float) -> Call:
    call, name = fault.call or {}, str(fault.registered_name)
    allowed = tolerance("float32", call["dtype"], "float16" if name in policy.PRODUCTS else None)
    # Python has no literal for an infinity, so the script gets it as text in a tuple.
    attributes = [(it,) if it in ("inf", "-inf", "nan") else it for it in call["attributes"]]
    return {"name": name, **call, "attributes": attributes} | {
        "is_random": name in policy.RANDOM or name in policy.MANY_ANSWERS,
        "uncompared": list(policy.UNCOMPARED.get(name, ())),
        "tolerance": allowed.guard,
        "bias": allowed.systematic,
        "time_limit": time_limit,
    }


def _tensors(inputs: Any) -> Iterator[dict[str, Any]]:
    for it in filter(None, inputs):
        yield from _tensors(it) if isinstance(it, list) else [it]


def _reshaped(call: Call, change: Callable[[Shape], Shape]) -> Call:
    def changed(it: Any) -> Any:
        return [changed(part) for part in it] if isinstance(it, list) else it and it | {"shape": change(it["shape"])}

    return call | {"inputs": changed(call["inputs"])}


def _onset(call: Call, shows: Callable[[Call], bool | None]) -> str | None:
    """Inputs of the largest one's shape change together. Failing that, those that share its first long axis do."""
    shapes = [it["shape"] for it in _tensors(call["inputs"])]
    main: Shape = max(shapes, key=math.prod, default=[0])
    size, rank = math.prod(main), len(main)
    is_uniform = all(it == main or math.prod(it) == 1 for it in shapes)
    axis = next((index - rank for index, it in enumerate(main) if it > 1), -1)
    length = size if is_uniform else main[axis]

    def of_length(count: int) -> Call:
        if is_uniform:
            return _reshaped(call, lambda it: [*[1] * (rank - 1), count] if it == main else it)
        return _reshaped(
            call,
            lambda it: [count if (index - len(it), old) == (axis, length) else old for index, old in enumerate(it)],
        )

    def of_rank(count: int) -> Call:
        def change(shape: Shape) -> Shape:
            return (
                [*[2 if size == 1 else 1] * (count - rank), *shape[max(rank - count, 0) :]]
                if len(shape) == rank
                else shape
            )

        return _reshaped(call, change)

    if length > 1 and shows(of_length(1)) is False and shows(of_length(length)):
        first = 2 + bisect.bisect_left(range(2, length), True, key=lambda it: bool(shows(of_length(it))))
        return f"from {first * size // length:,} elements"
    if not shows(_reshaped(call, lambda shape: [min(it, 2) for it in shape])):
        return None  # A lower rank is also a smaller tensor, so its result would prove nothing.
    results = {it: it == rank or shows(of_rank(it)) for it in _RANKS if size and shapes}
    faulty = [str(it) for it, result in results.items() if result]
    return f"only at rank {', '.join(faulty)}" if False in results.values() else None


def _new_file(folder: Path, name: str) -> Path:
    """No file of the user's is replaced."""
    for number in itertools.count(1):
        path = folder / (re.sub(r"\W", "_", name) + (f"_{number}" if number > 1 else "") + ".py")
        if not path.with_suffix(".npz").exists():
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path
    raise AssertionError


def _script(call: Call, fault: Fault, versions: Mapping[str, str]) -> str:
    """All that came from the device or the script is in literals. The layer and the line are the user's own affair."""
    about = {"status": fault.status, "detail": fault.detail, "onset": fault.onset, "versions": dict(versions)}
    is_made_up = not call["values"].endswith(".npz")
    values = (
        "The values are made up."
        if is_made_up
        else "The values are the user's own tensors, in the file that CALL names."
    )
    literals = (
        f"{name} = {pprint.pformat(it, width=110, sort_dicts=False)}" for name, it in (("SEEN", about), ("CALL", call))
    )
    ending = "\n".join([f"\n\n# {values}", *literals, '\nif __name__ == "__main__":\n    main(CALL)\n'])
    return _SOURCE.read_text() + ending.encode("ascii", "backslashreplace").decode()


def _fails_on_the_device(script: Path, workers: Workers) -> bool:
    with contextlib.closing(
        Process([sys.executable, "-B", str(script)], {**os.environ, **workers.environment})
    ) as process:
        ended = process.receive(SECONDS_TO_START + workers.time_limit)
        return ended.content != 0 and _CPU_HAS_RUN in process.output()
