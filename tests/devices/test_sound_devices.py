"""Plug-in devices with no kernels of their own."""

import signal
from pathlib import Path

import pytest

from normdispatch.dtypes import FLOATS
from support.devices import run_on_device

PROGRAM = Path(__file__).with_name("programs") / "sound_devices.py"


def test_an_opaque_device_really_kills_whoever_reads_its_pointer():
    source = "import ctypes, paddle; ctypes.string_at(paddle.ones([4]).data_ptr(), 4)"
    run_on_device(source, name="custom_cpu")
    assert run_on_device(source, name="sycl", opaque=True, check=False).returncode == -signal.SIGSEGV


@pytest.mark.parametrize(
    ("stride_kernels", "calls"),
    [
        ("1", ["every case", "float16"]),
        ("0", ["the report's cases", "float64", "bfloat16"]),
        *(pytest.param(flag, ["every case", dtype], marks=pytest.mark.large) for flag in "01" for dtype in FLOATS),
    ],
    ids=str,
)
def test_every_op_is_right_on_the_second_card_of_an_opaque_device(stride_kernels, calls):
    """https://github.com/PaddlePaddle/PaddleNLP/issues/9403 and https://github.com/NVIDIA/apex/issues/1736"""
    arguments = ["second_device", *calls]
    run_on_device(PROGRAM, arguments=arguments, name="sycl", opaque=True, FLAGS_use_stride_kernel=stride_kernels)


def test_an_empty_gradient_stays_on_its_device():
    run_on_device(PROGRAM, arguments=["empty_gradients"], name="sycl", opaque=True)


def test_recompute_replays_dropout_on_a_device():
    """https://github.com/allenai/OLMo-core/pull/828"""
    run_on_device(PROGRAM, arguments=["dropout_under_recompute"], name="sycl", opaque=True)


def test_attention_in_blocks_is_right_on_a_device():
    run_on_device(PROGRAM, arguments=["attention_in_blocks"], name="sycl", opaque=True)


def test_a_check_does_not_change_the_default_device_of_other_threads():
    run_on_device(PROGRAM, arguments=["default_device_of_other_threads"], name="sycl", opaque=True)


@pytest.mark.parametrize("kind", ["causal", pytest.param("full", marks=pytest.mark.large)])
def test_attention_on_4096_tokens_takes_under_500_mb_on_a_device(kind):
    run_on_device(PROGRAM, arguments=["long_attention", kind], name="sycl", opaque=True)
