import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "llama.py"


def run_example(*arguments, **environment):
    command = [sys.executable, str(EXAMPLE), "--repeats=1", "--prefill-repeats=1", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, env=os.environ | environment)


def test_smollm2_gives_the_stock_tokens_on_the_cpu_kernels_in_both_dtypes():
    result = run_example("--tokens=7", "--prefill=16", "--prompt=What is the capital of France?")
    assert result.returncode == 0, result.stderr
    ways = "float32, stock; float32, enabled; float32, enabled and patched; "
    ways += "bfloat16, enabled; bfloat16, enabled and patched"
    assert f"{ways}:\n'The capital of France is Paris.'" in result.stdout
    assert re.search(r"bfloat16, stock +raises", result.stdout)


@pytest.mark.large
def test_the_example_fails_when_an_op_runs_elsewhere():
    result = run_example("--tokens=2", "--prefill=0", "--prompt=Hi", NORMDISPATCH_BACKENDS="composed")
    assert result.returncode == 1
    for op in "paddle.matmul", "rms_norm", "attention":
        assert f"{op} did not run on the cpu backend in float32, enabled and patched" in result.stderr
