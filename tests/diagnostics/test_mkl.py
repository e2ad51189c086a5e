import json

import paddle
import pytest

from normdispatch.diagnostics import mkl
from normdispatch.diagnostics.child.speed import product_gflops
from normdispatch.diagnostics.findings import DeviceReport
from normdispatch.diagnostics.render.results import Report
from normdispatch.diagnostics.workers import Outcome, Workers
from normdispatch.testing.findings import CRASH
from normdispatch.testing.machine import Machine

VARIABLE = "MKL_DEBUG_CPU_TYPE"


@pytest.fixture(autouse=True)
def on_x86_without_the_variable(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setattr(mkl.platform, "machine", lambda: "x86_64")


def measured(monkeypatch, plain, tuned):
    """Each figure is what a child gives, without or with the variable."""

    def run(workers, title, jobs):
        if workers.environment.get(VARIABLE) != "5":
            return [Outcome(plain)]
        assert workers.environment["CUSTOM_DEVICE_ROOT"] == workers.environment["CUDA_VISIBLE_DEVICES"] == ""
        return [Outcome(failure=CRASH) if tuned == CRASH else Outcome(tuned)]

    monkeypatch.setattr(Workers, "run", run)
    return mkl.compare_products(Workers(), mkl.time_tuned_product(Workers()))


@pytest.mark.parametrize(("tuned", "is_advised"), [(80, True), (38, True), (33, False), (25, False), (12, False)])
def test_the_variable_is_advised_only_for_a_clear_gain(monkeypatch, tuned, is_advised):
    device = DeviceReport("cpu", (), (), product_speed=measured(monkeypatch, 25, tuned))
    report = Report(Machine({"paddle": "3"}, {}, ("cpu",), (), ()), (device,))
    for text in (report.to_text(), report.to_markdown()):
        assert (f"export {VARIABLE}=5" in text) == is_advised
    assert f"25 GFLOPS here, and {tuned} " in report.to_markdown()
    assert json.loads(report.to_json())["devices"][0]["product_speed"] == {
        "gflops": 25,
        "variables": {VARIABLE: "5"},
        "gflops_with_variables": tuned,
        "is_advised": is_advised,
    }


def test_nothing_is_said_if_the_variable_crashes_the_product(monkeypatch):
    assert measured(monkeypatch, 25, CRASH) is None


def test_nothing_is_said_if_the_user_has_set_the_variable(monkeypatch):
    monkeypatch.setenv(VARIABLE, "5")
    assert measured(monkeypatch, 25, 80) is None


def test_nothing_is_said_on_a_processor_that_mkl_does_not_serve(monkeypatch):
    monkeypatch.setattr(mkl.platform, "machine", lambda: "aarch64")
    assert measured(monkeypatch, 25, 80) is None


def test_a_wrong_product_has_no_speed(monkeypatch):
    assert product_gflops() > 0
    monkeypatch.setattr(paddle, "matmul", lambda a, b: a)
    assert product_gflops() is None
