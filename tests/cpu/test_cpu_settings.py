from pathlib import Path

import pytest

import normdispatch_cpu as cpu
from normdispatch_cpu._settings import _apply_environment

PROGRAMS = Path(__file__).with_name("programs")


def test_auto_is_the_best_instruction_set_and_baseline_is_always_there():
    cpu.configure(isa=" Baseline ")
    assert cpu.settings().isa == "baseline" == cpu.instruction_sets()[-1]
    cpu.configure(isa="auto")
    assert cpu.settings().isa == cpu.instruction_sets()[0]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"isa": "avx3", "pool_mb": 1}, ValueError, "isa: 'avx3'.*auto, .*baseline"),
        ({"isa": 2}, TypeError, "isa"),
        ({"isa": "baseline", "pool_mb": -1}, ValueError, "pool_mb"),
        ({"pool_mb": 1.5}, TypeError, "pool_mb"),
        ({"devices": ["acme", " GPU "], "pool_mb": 1}, ValueError, "devices: gpu is an accelerator"),
        ({"devices": ["acme:0"]}, ValueError, "without an id"),
        ({"devices": ["acme"], "pool_mb": -1}, ValueError, "pool_mb"),
        ({"devices": [0]}, TypeError, "devices"),
    ],
)
def test_a_bad_value_changes_nothing(changes, error, message):
    before = cpu.settings()
    with pytest.raises(error, match=message):
        cpu.configure(**changes)
    assert cpu.settings() == before


def test_the_environment_is_read_on_import(run_python):
    source = "import normdispatch_cpu; print(normdispatch_cpu.settings())"
    output = run_python(
        source, NORMDISPATCH_CPU_ISA=" BASELINE ", NORMDISPATCH_CPU_POOL_MB=" 7", NORMDISPATCH_CPU_DEVICES="Acme, sycl,"
    )
    assert output == "Settings(isa='baseline', pool_mb=7, devices=('acme', 'sycl'))"


@pytest.mark.parametrize(
    ("variable", "value", "cure"),
    [("NORMDISPATCH_CPU_ISA", "sse9", "auto, .*baseline"), ("NORMDISPATCH_CPU_POOL_MB", "1GB", "whole number")],
)
def test_a_bad_variable_is_named_with_its_cure(monkeypatch, variable, value, cure):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable}(?=.*'{value}').*{cure}"):
        _apply_environment()


def test_without_the_native_module_calls_work_and_the_reason_is_given(run_python):
    assert "install GCC or Clang" in run_python(PROGRAMS / "without_native_module.py")
