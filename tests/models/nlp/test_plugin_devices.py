import os
from pathlib import Path

import pytest

from support.devices import BROKEN_MATMUL, run_on_device
from support.doctor import VIEWS
from support.processes import run_python

STOCK_THEN_PATCHED = Path(__file__).with_name("programs") / "stock_then_patched.py"
SUCCESS = "patched: the CPU's tokens and losses"


def test_a_broken_matmul_stops_stock_llama_but_not_patched_llama():
    output = run_on_device(STOCK_THEN_PATCHED, faults=f"{BROKEN_MATMUL},{VIEWS}").stdout
    assert "holds no memory" in output.partition("stock:")[2]
    assert SUCCESS in output


def test_a_device_without_kernels_runs_llama_once_it_is_enabled_as_advised():
    output = run_on_device(STOCK_THEN_PATCHED, name="sycl").stdout
    assert "contiguous" in output.partition("stock:")[2]
    assert "its views need nd.enable" in output
    assert SUCCESS in output


@pytest.mark.skipif(os.environ.get("NORMDISPATCH_TEST_PLUGIN") != "1", reason="set NORMDISPATCH_TEST_PLUGIN=1")
def test_the_installed_plugin():
    output = run_python(STOCK_THEN_PATCHED, timeout=600).stdout
    print(output)
    assert SUCCESS in output
