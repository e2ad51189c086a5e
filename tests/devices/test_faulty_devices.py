"""Plug-in devices with planted faults. Results and gradients must stay right, and on the device."""

import signal
from pathlib import Path

import pytest

from support.devices import BROKEN_MATMUL, run_on_device

PROGRAM = Path(__file__).with_name("programs") / "faulty_devices.py"


KERNELS = ("matmul", "bmm", "add", "multiply", "divide", "softmax")


def everywhere(when, fault):
    return ",".join(f"{kernel}:{when}={fault}" for kernel in KERNELS)


def run(function, faults, *arguments, **options):
    """Every kernel is registered, sound unless `faults` says otherwise."""
    faults += "," + everywhere("never", "none")
    return run_on_device(PROGRAM, "npu", faults, opaque=True, arguments=(function, *arguments), **options)


@pytest.mark.parametrize("extent", ["the report's cases", pytest.param("every case", marks=pytest.mark.large)])
def test_sound_kernels_of_a_device_are_used_and_not_accused(extent):
    run("sound_kernels", "", extent)


@pytest.mark.parametrize("fault", ["unallocated", "zeros", "wrong", "raises"])
def test_every_op_moves_to_the_host_when_every_kernel_is_faulty(fault):
    run("every_kernel_faulty", everywhere("always", fault))


def test_a_fault_that_needs_a_large_tensor_is_caught_at_that_size_alone():
    run("faulty_when_large", everywhere("large", "zeros"))


@pytest.mark.parametrize(
    ("more_faults", "form"),
    [
        ("", "composed.bmm"),
        ("bmm:always=wrong", "composed.matrices"),
        ("bmm:always=unallocated,matmul:rank2=unallocated", "host"),
    ],
)
def test_attention_finds_the_first_form_of_the_product_that_works(more_faults, form):
    run("first_working_product", f"{BROKEN_MATMUL},{more_faults}", form)


def test_batch_norm_under_create_graph_is_guarded_and_a_failed_write_changes_nothing():
    run("batch_norm_under_create_graph", "multiply:always=wrong")


def test_a_plugin_kernel_that_returns_an_unallocated_tensor():
    """https://github.com/PaddlePaddle/PaddleNLP/issues/9388"""
    run("unallocated_plugin_result", "bmm:always=unallocated")


def test_a_crash_cannot_be_caught_but_can_be_disabled():
    faults = "softmax:always=crashes"
    assert run("attention", faults, check=False).returncode == -signal.SIGSEGV
    run("attention", faults, NORMDISPATCH_DISABLE="composed:masked_softmax")


@pytest.mark.parametrize("function", ["users_op_with_rsqrt_off", "half_precision_gradients_with_rsqrt_off"])
def test_an_rsqrt_that_is_five_percent_off(function):
    run(function, "rsqrt:always=off")
