import os
import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "examples" / "llama.py"


def run_example(*arguments, **environment):
    command = [sys.executable, str(EXAMPLE), "--repeats=1", "--prefill-repeats=1", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, env=os.environ | environment)


def test_smollm2_gives_the_stock_tokens_with_every_norm_and_attention_on_the_cpu_kernels():
    result = run_example("--tokens=7", "--prefill=16", "--prompt=What is the capital of France?")
    assert result.returncode == 0, result.stderr
    assert "91 layers patched, 0 skipped" in result.stdout
    stock, patched = re.findall(r"^(?:stock|patched): +'(.*)'$", result.stdout, re.MULTILINE)
    assert stock == patched == "The capital of France is Paris."
    assert "prefill of 16 tokens" in result.stdout
    passes = 7 + 1
    assert re.search(rf"rms_norm\W+cpu\W+{61 * passes}\b", result.stdout)
    assert re.search(rf"attention\W+cpu\W+{30 * passes}\b", result.stdout)


def test_the_example_fails_when_an_op_runs_elsewhere():
    result = run_example("--tokens=2", "--prefill=0", "--prompt=Hi", NORMDISPATCH_BACKENDS="composed")
    assert result.returncode == 1
    assert "0 of 122 rms_norm calls ran on the cpu backend" in result.stderr
    assert "0 of 60 attention calls ran on the cpu backend" in result.stderr
