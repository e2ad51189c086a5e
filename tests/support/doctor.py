"""Running `normdispatch doctor` on a test device."""

import json
import sys

from normdispatch.diagnostics.script import Script
from normdispatch.sandbox.sandbox import METHODS, open_sandbox
from support.devices import device_environment
from support.processes import TESTS, python_command, run_python

PROGRAMS = TESTS / "doctor" / "programs"
# These are right, but round differently from the CPU's kernels.
SOUND = ",".join(f"{name}:never=none" for name in ("matmul", "softmax", "gelu", "tanh", "tanh_grad", "sqrt", "exp"))
VIEWS = "contiguous:never=none,strided_copy:never=none,fill:never=none"
# A device without VIEWS cannot make a tensor contiguous, which the doctor would rightly report.
UNSTRIDED = {"FLAGS_use_stride_kernel": "0"}
_MAIN = "import runpy; runpy.run_module('normdispatch', run_name='__main__')"


def doctor_command(faults, *words):
    return python_command(_MAIN, arguments=["doctor", *words], **device_environment(faults=faults))


def run_doctor(faults, *words, **environment):
    environment = device_environment(faults=faults) | environment
    return run_python(_MAIN, arguments=["doctor", *words], check=False, timeout=1200, **environment)


def diagnose(faults, *words, **environment):
    result = run_doctor(faults, "--json", *words, **environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


# A script that starts with this is examined by halving, as in an install without the compiled module.
WITHOUT_THE_MODULE = "import sys; sys.modules['normdispatch.table._table'] = None\n"


def run_once(script, *arguments, methods=METHODS, **setup):
    """Make one of the doctor's runs, on this process's devices."""
    with open_sandbox(methods) as sandbox:
        return Script(sandbox, [str(script), *map(str, arguments)], 2, 30, print).run("", **setup)


def restricted(rights):
    """Return the words to put before a command; restricted.py lists the rights."""
    return [sys.executable, str(PROGRAMS / "restricted.py"), rights]


def state_of(folder):
    """Return each path under the folder, with a file's bytes, mode and time."""
    return {
        path: (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns) if path.is_file() else None
        for path in folder.rglob("*")
    }


def faults_in(diagnosis):
    return {it["kernel"]: (it["status"], it["layer"], it["phase"]) for it in diagnosis["faults"]}


def black_list(diagnosis):
    return diagnosis["advice"]["variables"]["CUSTOM_DEVICE_BLACK_LIST"]
