import json
import os
import re
import subprocess
import sys
from pathlib import Path

import normdispatch_sycl
import pytest

from support.processes import TESTS, run_python
from support.sycl import sycl_environment

PROGRAMS = Path(__file__).with_name("programs")

PATH = os.environ["PYTHONPATH"].split(os.pathsep)
OPS = {"rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm", "mask_add", "masked_softmax", "batch_norm"}


def run(name, **environment):
    return run_python(PROGRAMS / name, path=PATH, **{**sycl_environment(), **environment})


@pytest.mark.parametrize(
    ("gpu_geometry", "card", "dtypes"),
    # The CPU emulates a GPU's sub-groups slowly, and the dtypes differ only in loads and stores, which both share.
    [("0", "sycl:1", "float32,float16,bfloat16"), ("1", "sycl:0", "float32")],
)
def test_the_check_passes(gpu_geometry, card, dtypes):
    command = [sys.executable, "-m", "normdispatch", "check", "sycl", "--json", "--device", card, "--dtype", dtypes]
    environment = {**os.environ, **sycl_environment(), "NORMDISPATCH_SYCL_GPU_GEOMETRY": gpu_geometry}
    result = subprocess.run(
        [*command, "--time-limit", "120"], env=environment, cwd=TESTS, capture_output=True, text=True
    )
    found = json.loads(result.stdout)
    assert (found["failures"], result.returncode) == ([], 0)
    passed = {(row["op"], row["dtype"]) for row in found["rows"] if row["passed"]}
    assert passed == {(op, dtype) for op in OPS for dtype in dtypes.split(",")}
    refusals = [(row["op"], "gate" in reason) for row in found["rows"] for reason in row["refusals"]]
    assert set(refusals) == {("rms_norm", True)}
    assert None not in [row["backward_error"] for row in found["rows"]]


def test_no_kernel_needs_float64():
    """Many GPUs lack it, but the CPU would run such a kernel without complaint."""
    library = Path(normdispatch_sycl.__file__).with_name("libkernels.so").read_bytes()
    # A SPIR-V module has a magic number, four more words, and then its OpCapability instructions.
    modules = re.findall(rb"\x03\x02\x23\x07.{16}((?:\x11\x00\x02\x00.{4})+)", library, re.DOTALL)
    capabilities = {number for module in modules for number in memoryview(module).cast("I")[1::2]}
    float64, int64 = 10, 11
    assert capabilities & {float64, int64} == {int64}


def test_a_patched_llama_gives_the_cpus_tokens_and_losses():
    run("patched_llama.py", FLAGS_use_stride_kernel="0")
