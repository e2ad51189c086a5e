import json
import subprocess
import sys

import pytest

from released.stored import load_json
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


@pytest.mark.parametrize("name", COMMANDS)
def test_todays_json_has_every_stored_field_with_its_type(name):
    command = [sys.executable, "-m", "normdispatch", *COMMANDS[name], "--import=released.faulty_plugin", "--json"]
    child = subprocess.run(command, cwd=TESTS, capture_output=True, text=True, timeout=300)
    assert child.stdout, child.stderr
    today, stored = json.loads(child.stdout), load_json(name)
    assert today["schema_version"] == stored["schema_version"]
    assert set(fields(stored)) - set(fields(today)) == set()
