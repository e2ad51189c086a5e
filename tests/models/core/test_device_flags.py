from pathlib import Path

from support.devices import run_on_device

PROGRAMS = Path(__file__).with_name("programs")


def test_patch_names_what_a_device_without_a_contiguous_kernel_needs():
    result = run_on_device(PROGRAMS / "follow_flag_advice.py", name="acme")
    assert "note: acme cannot make a strided tensor contiguous" in result.stdout
