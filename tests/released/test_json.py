import json
import os
import platform
import subprocess
import sys

import pytest

from released.stored import FILES, RELEASES, load_json
from support.doctor import diagnose
from support.processes import TESTS

# The keys of these objects are data, such as the names of backends.
MAPPINGS = ("calls", "refusals", "variables")
COMMANDS = {
    "report": ["report", "--op=mask_add,masked_mean", "--dtype=float32", "--bench"],
    "check": ["check", "wrong"],
}


def fields(value, path=""):
    """Yield each field's path with its type. A null does not show the type."""
    yield path, None
    if value is not None:
        yield path, type(value).__name__
    if isinstance(value, list):
        for item in value:
            yield from fields(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from fields(item, f"{path}[]" if path.endswith(MAPPINGS) else f"{path}.{key}")


def assert_has_every_stored_field(today, command, absent=()):
    """One run serves every release, since each takes seconds."""
    releases = [release for release in RELEASES if (FILES / release / f"{command}.json").exists()]
    assert releases
    for release in releases:
        stored = load_json(f"{release}/{command}")
        assert today["schema_version"] == stored["schema_version"], release
        missing = set(fields(stored)) - set(fields(today))
        assert {(path, kind) for path, kind in missing if not path.startswith(absent)} == set(), release


@pytest.mark.parametrize("name", COMMANDS)
def test_todays_json_has_every_stored_field_with_its_type(name):
    command = [sys.executable, "-m", "normdispatch", *COMMANDS[name], "--import=released.faulty_plugin", "--json"]
    # The report times the matrix product only on x86-64, and only if this variable is not set.
    environment = {key: value for key, value in os.environ.items() if key != "MKL_DEBUG_CPU_TYPE"}
    absent = () if platform.machine().lower() in ("x86_64", "amd64") else (".devices[].product_speed",)
    child = subprocess.run(command, cwd=TESTS, env=environment, capture_output=True, text=True, timeout=300)
    assert child.stdout, child.stderr
    assert_has_every_stored_field(json.loads(child.stdout), name, absent)


def test_todays_diagnosis_has_every_stored_field_with_its_type():
    diagnosis = diagnose("gelu:always=off10", TESTS / "released" / "programs" / "one_layer.py")
    assert_has_every_stored_field(diagnosis, "doctor")
