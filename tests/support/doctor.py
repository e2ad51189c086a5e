"""Running `normdispatch doctor` on a test device."""

import json

from support.devices import device_environment
from support.processes import TESTS, python_command, run_python

PROGRAMS = TESTS / "doctor" / "programs"
# These are right, but round differently from the CPU's kernels.
SOUND = ",".join(f"{name}:never=none" for name in ("matmul", "softmax", "gelu", "tanh", "tanh_grad", "sqrt", "exp"))
# The test device has no kernel to make a tensor contiguous, which the doctor would rightly report.
UNSTRIDED = {"FLAGS_use_stride_kernel": "0"}
_MAIN = "import sys; from normdispatch.diagnostics.command_line import main; sys.exit(main())"


def doctor_command(faults, *words):
    return python_command(_MAIN, arguments=["doctor", *words], **device_environment(faults=faults))


def run_doctor(faults, *words, **environment):
    environment = device_environment(faults=faults) | environment
    return run_python(_MAIN, arguments=["doctor", *words], check=False, timeout=1200, **environment)


def diagnose(faults, *words, **environment):
    result = run_doctor(faults, "--json", *words, **environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def faults_in(diagnosis):
    return {it["kernel"]: (it["status"], it["layer"], it["phase"]) for it in diagnosis["faults"]}


def black_list(diagnosis):
    return diagnosis["advice"]["variables"]["CUSTOM_DEVICE_BLACK_LIST"]
