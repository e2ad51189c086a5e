import copy
import pickle
import pickletools

import numpy as np
import paddle
import pytest

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import WIDTH, assert_close, assert_patched_matches_stock, rms_norm_calls, set_random_weight
from models.core.inline_layers import Operators
from models.core.layers import Model, Norm, NormPipe, output, sample
from normdispatch.models import rules
from normdispatch.verify.tolerances import tolerance


def dispatched_calls(model):
    before = rms_norm_calls()
    model(sample())
    return rms_norm_calls() - before


def test_every_norm_is_dispatched_with_the_stock_result():
    model = Model()
    stock = StockRun(model, output)
    nd.patch(model)
    assert dispatched_calls(model) == Model.NORMS
    stock.assert_matches(output(model))


def test_layers_parameters_and_names_survive():
    model = Model()
    layers, state, text = model.sublayers(), model.state_dict(), repr(model)
    nd.patch(model)
    assert all(a is b for a, b in zip(model.sublayers(), layers, strict=True))
    assert list(model.state_dict()) == list(state)
    assert all(model.state_dict()[key] is state[key] for key in state)
    assert repr(model) == text
    assert isinstance(model.last, NormPipe)
    assert model.last.__class__ is NormPipe


def test_hooks_still_run_and_can_be_removed():
    norm = Norm()
    plain = norm(sample())
    handles = [
        norm.register_forward_pre_hook(lambda layer, inputs: -inputs[0]),
        norm.register_forward_post_hook(lambda layer, inputs, output: output * 2),
    ]
    nd.patch(norm)
    assert_close(norm(sample()), plain * -2)
    for handle in handles:
        handle.remove()
    assert_close(norm(sample()), plain)


def test_the_input_keeps_its_keyword():
    norm = Norm()
    expected = norm(hidden_states=sample())
    nd.patch(norm)
    assert_close(norm(hidden_states=sample()), expected)


def test_other_models_and_classes_are_untouched():
    earlier, members = Model(), [dict(vars(cls)) for cls in (Norm, NormPipe)]
    nd.patch(Model())
    assert dispatched_calls(earlier) == dispatched_calls(Model()) == 0
    assert [dict(vars(cls)) for cls in (Norm, NormPipe)] == members


def test_patching_twice_changes_nothing_more():
    model = Model()
    first = nd.patch(model)
    classes = [type(layer) for layer in model.sublayers()]
    second = nd.patch(model)
    assert [type(layer) for layer in model.sublayers()] == classes
    assert [layer.already_patched for layer in first.patched] == [False] * Model.NORMS
    assert [layer.already_patched for layer in second.patched] == [True] * Model.NORMS


def test_undo_restores_the_stock_layers():
    model = Model()
    attributes = set(vars(model.last))
    nd.patch(model).undo()
    assert type(model.last) is NormPipe
    assert set(vars(model.last)) == attributes
    assert dispatched_calls(model) == 0


def test_a_second_undo_leaves_a_later_patch_alone():
    model = Model()
    first = nd.patch(model)
    first.undo()
    nd.patch(model)
    first.undo()
    assert dispatched_calls(model) == Model.NORMS


def test_a_deep_copy_is_patched_and_independent():
    model = Model()
    nd.patch(model)
    twin = copy.deepcopy(model)
    assert dispatched_calls(twin) == Model.NORMS
    twin.last.weight.set_value(paddle.zeros([WIDTH]))
    assert_close(twin(sample()), paddle.ones([2, 3, WIDTH]))
    nd.patch(twin).undo()
    assert (dispatched_calls(twin), dispatched_calls(model)) == (0, Model.NORMS)


class Weightless(paddle.nn.Layer):  # Paddle 3.0 cannot pickle a parameter
    def forward(self, x):
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 0.5)


class WeightlessPipe(Weightless):
    def forward(self, x):
        return super().forward(x) + 1


def test_a_pickled_model_is_patched():
    nd.register_rms_norm(Weightless, epsilon=0.5, weight=None)
    model = paddle.nn.Sequential(Weightless(), WeightlessPipe())
    nd.patch(model)
    twin = pickle.loads(pickle.dumps(model))
    assert dispatched_calls(twin) == 2
    assert_close(twin(sample()), model(sample()))


def test_a_shared_layer_is_patched_once():
    norm = Norm()
    model = paddle.nn.Sequential(norm, paddle.nn.Sequential(norm))
    patch = nd.patch(model)
    assert (len(patch.patched), dispatched_calls(model)) == (1, 2)
    patch.undo()
    assert type(norm) is Norm


def test_later_changes_of_epsilon_weight_and_dtype_are_followed():
    stock, norm = Norm(), Norm()
    nd.patch(norm)
    norm(sample())
    for layer in (stock, norm):
        layer.eps = 3.0
        set_random_weight(layer, "float32")
    assert_close(norm(sample()), stock(sample()))
    for layer in (stock, norm):
        layer.to(dtype="float64")
    assert norm(sample()).dtype == paddle.float64
    assert_close(norm(sample()), stock(sample()))


def test_a_weight_that_a_hook_computes_is_followed():
    norm = Norm()
    nd.patch(norm)
    expected = norm(sample()) * 2
    doubled = norm.weight * 2
    del norm.weight
    norm.register_forward_pre_hook(lambda layer, inputs: setattr(layer, "weight", doubled))
    assert_close(norm(sample()), expected)


def test_a_subclass_keeps_its_own_arithmetic_around_super():
    assert_patched_matches_stock(NormPipe(), "float32", call=lambda layer, x: layer((x * 2, 8.0)))


class OtherForward(Norm):
    def forward(self, x):
        return self._norm(x) * (2 + self.weight)


class OtherHelper(Norm):
    def _norm(self, x):
        return x / x.abs().mean(-1, keepdim=True)


class NamesItsBase(Norm):
    def forward(self, x):
        return Norm.forward(self, x)


def with_instance_attribute(name):
    norm = Norm()
    setattr(norm, name, lambda x: x * 3)
    return norm


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (OtherForward, "OtherForward.forward does not call super().forward"),
        (NamesItsBase, "NamesItsBase.forward does not call super().forward"),
        (OtherHelper, "overrides Norm._norm"),
        (lambda: with_instance_attribute("_norm"), "overrides Norm._norm"),
        (lambda: with_instance_attribute("forward"), "replaced on the instance"),
    ],
)
def test_overridden_arithmetic_is_skipped(build, reason):
    layer = build()
    expected = layer(sample())
    patch = nd.patch(layer)
    assert patch.patched == ()
    assert reason in patch.skipped[0].reason
    assert paddle.equal_all(layer(sample()), expected)


def test_a_wrapper_added_after_patching_is_kept():
    norm = Norm()
    nd.patch(norm)
    expected, inner = norm(sample()) + 1, norm.forward
    norm.forward = lambda x: inner(x) + 1
    norm.extra = norm.create_parameter([1])
    nd.patch(norm).undo()
    assert type(norm) is Norm
    assert_close(norm(sample()), expected)


class FailingChange:
    description = "nothing"

    def is_applied(self):
        return False

    def apply(self):
        raise RuntimeError("broken")


def failing_rule(layer):
    raise RuntimeError("broken")


def test_a_layer_that_cannot_be_examined_is_skipped(monkeypatch):
    model = Model()
    monkeypatch.setattr(rules, "RULES", (lambda it: failing_rule(it) if it is model.last else None, *rules.RULES))
    assert [(it.name, it.reason) for it in nd.patch(model).skipped] == [
        ("last", "it could not be examined (RuntimeError: broken)")
    ]


def test_a_failure_leaves_the_model_as_it_was(monkeypatch):
    model = Model()
    nd.patch(model.blocks[0])
    monkeypatch.setattr(rules, "RULES", (lambda it: FailingChange() if it is model.last else None, *rules.RULES))
    with pytest.raises(RuntimeError, match="broken"):
        nd.patch(model)
    assert dispatched_calls(model) == 1


@pytest.mark.parametrize(("model", "given"), [(None, "NoneType"), ([], "list"), (Model, "the class Model")])
def test_anything_but_a_layer_is_refused(model, given):
    with pytest.raises(TypeError, match=f"model must be an instance of paddle.nn.Layer, got {given}"):
        nd.patch(model)


def test_anything_but_a_tensor_gets_the_stock_error():
    norm = Norm()
    nd.patch(norm)
    with pytest.raises(AttributeError, match="'tuple' object has no attribute 'astype'"):
        norm((sample(),))


def test_a_pickle_names_one_function_of_ours_and_no_internals():
    model = paddle.nn.Sequential(Weightless(), paddle.nn.LayerNorm(4, weight_attr=False, bias_attr=False), Operators())
    assert len(nd.patch(model).patched) == 3
    names = [name for code, name, _ in pickletools.genops(pickle.dumps(model, 2)) if code.name == "GLOBAL"]
    assert [name for name in names if "normdispatch" in name] == ["normdispatch restore_layer"]


def test_a_pickle_of_a_later_release_says_so():
    with pytest.raises(ValueError, match="patched by a later normdispatch"):
        nd.restore_layer(Norm, Norm, "something new", {})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_input_may_change_in_place_before_backward_if_it_may_in_stock(dtype):
    class Centred(paddle.nn.Layer):
        def forward(self, x):
            x = x.astype("float32") - x.astype("float32").mean(-1, keepdim=True)
            return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 0.5)

    def gradient(layer):
        (leaf := sample()).stop_gradient = False
        y = layer(x := (leaf * 1).astype(dtype))
        x[:1] = 0
        y.backward(sample().astype(y.dtype))
        return leaf.grad

    layer = nd.register_layer_norm(Centred, epsilon=0.5, weight=None, bias=None)() if dtype == "float32" else Norm()
    expected = gradient(layer)
    nd.patch(layer)
    np.testing.assert_allclose(gradient(layer), expected, atol=tolerance(dtype).guard * float(expected.abs().max()))
    assert nd.stats().backward_calls
