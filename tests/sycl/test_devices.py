"""Which devices are served, and what happens without a compiler."""

import os
import subprocess
import sys
from pathlib import Path

import normdispatch_sycl
import pytest

import normdispatch as nd
from support.devices import device_environment
from support.processes import TESTS, run_python
from support.sycl import sycl_environment

PROGRAM = Path(__file__).with_name("programs") / "served_devices.py"


def run(function, environment):
    run_python(PROGRAM, arguments=[function], path=os.environ["PYTHONPATH"].split(os.pathsep), **environment)


def test_intel_gpu_is_served_by_default_and_its_calls_end_with_a_wait():
    run("served_with_a_wait", sycl_environment("intel_gpu", is_declared=False))


def test_another_name_is_served_once_the_user_says_so():
    run("served_once_configured", sycl_environment(is_declared=False))


def test_the_variable_says_so_too():
    environment = {**sycl_environment("arc", is_declared=False), "NORMDISPATCH_SYCL_DEVICES": "other, ARC"}
    run("served", environment)


def test_a_device_that_is_only_called_sycl_is_left_alone_and_sycl_is_not_loaded():
    run("left_alone", device_environment("sycl"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"devices": "gpu"}, "plug-in"),
        ({"devices": "sycl:0"}, "'sycl:0'"),
        ({"devices": "a", "gpu_geometry": 2}, "true"),
    ],
)
def test_a_bad_setting_changes_nothing(changes, message):
    with pytest.raises(nd.SettingError, match=message):
        normdispatch_sycl.configure(**changes)
    assert normdispatch_sycl.settings() == normdispatch_sycl.Settings()


@pytest.mark.parametrize("compiler", ["no-such-compiler", "g++"])
def test_without_a_sycl_compiler_the_install_says_what_to_get(tmp_path, compiler):
    command = [sys.executable, "-m", "pip", "install", "--target", tmp_path, TESTS.parent / "plugins/normdispatch-sycl"]
    result = subprocess.run(command, env={**os.environ, "SYCL_CXX": compiler}, capture_output=True, text=True)
    assert result.returncode != 0
    assert "conda install -c conda-forge dpcpp_linux-64" in " ".join((result.stdout + result.stderr).split())
