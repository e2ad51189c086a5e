"""A table's row is tried against the installed class. The library here is an imitation of PaddleNLP."""

import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import normdispatch as nd
from models.comparing import WIDTH, assert_patched_matches_stock, random_tensor
from models.core.imitation import FORMULA, llama_norm
from normdispatch._paddle import avx512
from support.devices import run_on_device

PROGRAMS = Path(__file__).with_name("programs")


def reason(layer):
    patch = nd.patch(layer)
    assert patch.patched == ()
    return patch.skipped[0].reason


def test_an_unchanged_class_is_patched_in_any_release(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddlenlp", SimpleNamespace(__version__="9.0"))
    assert_patched_matches_stock(llama_norm()(), "float32")


@pytest.mark.parametrize(
    "formula", [f"2 * {FORMULA}", f"{FORMULA}, x", f"({FORMULA}).detach()", f"({FORMULA}).astype('float64')"]
)
def test_a_class_whose_arithmetic_has_changed_is_left(formula):
    assert "on a trial input it gave other" in reason(llama_norm(formula)())


@pytest.mark.parametrize(
    "formula",
    [
        "normalised(x, self.variance_epsilon) * (1 + self.weight)",
        "normalised(x, 2 * self.variance_epsilon) * self.weight",
    ],
)
def test_a_class_that_has_become_another_norm_is_patched_as_that(formula):
    assert_patched_matches_stock(llama_norm(formula)(), "float32")


def test_a_class_with_other_arguments_is_left():
    assert "takes other arguments" in reason(llama_norm(arguments="x, residual=None")())


@pytest.mark.parametrize("when", ["unpickled", "patched"])
def test_a_forward_that_has_changed_since_the_patch_runs_with_one_warning(when, monkeypatch):
    cls, changed = llama_norm(), llama_norm(f"3 * {FORMULA}")
    layer, x = cls(), random_tensor([2, WIDTH])
    nd.patch(layer)
    layer(x)
    if when == "patched":
        monkeypatch.setattr(cls, "forward", changed.forward)
    else:
        restore, (_, _, *recipe), state = layer.__reduce_ex__(4)
        (layer := restore(changed, changed, *recipe)).__setstate__(state)
    with pytest.warns(
        nd.DispatchWarning, match="LlamaRMSNorm.forward runs its stock code, because on a trial"
    ) as caught:
        results = [layer(x) for _ in range(3)]
    assert len(caught) == 1
    assert all(paddle.equal_all(it, changed.forward(layer, x)) for it in results)


def test_a_class_that_cannot_run_is_trusted_only_in_a_named_release(monkeypatch):
    cls, library = llama_norm("missing_kernel(x)"), SimpleNamespace(__version__="2.8.1.post")
    monkeypatch.setitem(sys.modules, "paddlenlp", library)
    assert len(nd.patch(cls()).patched) == 1
    library.__version__ = "9.0"
    text = reason(cls())
    assert "cannot be tried on the CPU (NameError" in text
    exec(text.partition("not 9.0; if it still has the same formula, run ")[2], {"nd": nd, "LlamaRMSNorm": cls})
    assert len(nd.patch(cls()).patched) == 1


@pytest.fixture
def _without_avx512(monkeypatch):
    monkeypatch.setattr(avx512, "_has_avx512", lambda: False)
    monkeypatch.setitem(sys.modules, "paddlenlp", SimpleNamespace(__version__="9.0"))
    ops = dict(vars(paddle._C_ops))
    yield
    assert vars(paddle._C_ops) == ops


@pytest.mark.usefixtures("_without_avx512")
@pytest.mark.parametrize("name", ["fused_rms_norm", "fused_layer_norm"])
def test_a_kernel_that_the_processor_lacks_is_not_run_under_any_name(name):
    cls = llama_norm("alias(x, self.weight, None, 1e-6, 2)[0]", alias=getattr(paddle.incubate.nn.functional, name))
    assert "need AVX-512" in reason(cls())


@pytest.mark.usefixtures("_without_avx512")
def test_such_a_kernel_on_a_branch_not_taken_does_not_stop_the_trial():
    fused = "paddle.incubate.nn.functional.fused_rms_norm(x) if self.config.use_fused_rms_norm"
    assert_patched_matches_stock(llama_norm(f"{fused} else {FORMULA}")(), "float32")


def test_each_configuration_is_tried_once():
    runs = itertools.count().__next__
    cls = llama_norm(f"{FORMULA} * (1 + self.config.doubles + 0 * runs())", runs=runs)
    first = paddle.nn.LayerList([cls(doubles=False), cls(doubles=True)])
    assert [record.name for record in nd.patch(first).skipped] == ["1"]
    before = runs()
    assert len(nd.patch(paddle.nn.LayerList([cls(doubles=False) for _ in range(3)])).patched) == 3
    assert runs() == before + 1


def test_a_trial_leaves_no_trace():
    layer, hooked = llama_norm(f"{FORMULA} + 0 * paddle.uniform([1])")(), []
    layer.register_forward_pre_hook(lambda *_: hooked.append(1))
    weight = layer.weight.numpy().copy()

    def draws(action):
        paddle.seed(1)
        action()
        return paddle.rand([1]).item()

    assert draws(lambda: nd.patch(layer).patched[0]) == draws(lambda: None)
    assert (hooked, dict(nd.stats().calls), layer.weight.grad) == ([], {}, None)
    assert np.array_equal(layer.weight.numpy(), weight)
    assert paddle.is_grad_enabled()


@pytest.mark.parametrize("state", ["bfloat16", "float16", "lazy"])
def test_the_trial_does_not_need_the_layers_own_weight(state):
    classes = llama_norm(), llama_norm(f"2 * {FORMULA}")
    if state == "lazy":
        with paddle.LazyGuard():
            model = paddle.nn.LayerList([cls() for cls in classes])
    else:
        model = paddle.nn.LayerList([cls() for cls in classes]).to(dtype=state)
    patch = nd.patch(model)
    assert [record.name for record in patch.patched] == ["0"]
    assert "gave other values" in patch.skipped[0].reason


def test_the_trial_avoids_a_device_whose_kernels_are_wrong():
    run_on_device(PROGRAMS / "try_norms_on_device.py", name="acme", faults="multiply:always=wrong", opaque=True)
