"""A layer of an unknown class is judged by what it computes."""

import contextlib
from collections import deque
from types import ModuleType, SimpleNamespace

import paddle
import pytest
from paddle.nn import functional

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import WIDTH, random_tensor
from models.core.imitation import normalised
from normdispatch.verify.notices import forget_warnings


def layer_class(forward, *parameters, name="Block", **attributes):
    def init(self):
        paddle.nn.Layer.__init__(self)
        vars(self).update(attributes)
        for parameter in parameters:
            initializer = paddle.nn.initializer.Uniform(0.5, 1.0)
            self.add_parameter(parameter, self.create_parameter([WIDTH], default_initializer=initializer))

    return type(name, (paddle.nn.Layer,), {"__init__": init, "forward": forward})


def centred(x):
    return x - x.mean(-1, keepdim=True)


class OwnForward(paddle.nn.LayerNorm):
    def __init__(self):
        super().__init__(WIDTH)

    def forward(self, x):
        return functional.layer_norm(x.astype(self.weight.dtype), WIDTH, self.weight, self.bias, self._epsilon)


NORMS = [
    (layer_class(lambda self, x: normalised(x, self.tiny) * self.g, "g", rate=0.1, tiny=1e-6), "rms_norm"),
    (
        layer_class(lambda self, x: (normalised(x.astype("float32"), 1e-12) * (1 + self.g)).astype(x.dtype), "g"),
        "rms_norm",
    ),
    (layer_class(lambda self, x: normalised(x, 0.25), name="MyLayerNorm"), "rms_norm"),
    (layer_class(lambda self, x: normalised(centred(x), self.eps) * self.b + self.a, "a", "b", eps=1e-5), "layer_norm"),
    (layer_class(lambda self, x: functional.layer_norm(x, self.size), size=[WIDTH]), "layer_norm"),
    (OwnForward, "layer_norm"),
]


def assert_patched_as(layer, op):
    x = random_tensor([2, 3, WIDTH]) + 1
    stock = StockRun(layer, lambda it: it(x.astype("float32")))
    assert [record.description for record in nd.patch(layer).patched] == [f"nd.{op}"]
    stock.assert_matches(layer(x))
    assert nd.stats().calls == {(op, "cpu"): 1}


@pytest.mark.parametrize(("cls", "op"), NORMS)
def test_a_norm_of_an_unknown_class_is_patched_without_being_registered(cls, op):
    assert_patched_as(cls(), op)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: normalised(x, 1e-6).clip(-50, 50),
        lambda self, x: normalised(x, 1e-6) * (2 if x.shape[0] == 64 else 1),
        lambda self, x: normalised(x, 1e-6) * (2 if x.sum() > 1e20 else 1),
    ],
)
def test_code_that_could_tell_other_inputs_apart_gets_the_line_that_registers_it(forward):
    cls = layer_class(forward)
    (skipped,) = nd.patch(cls()).skipped
    line = 'nd.register_rms_norm(Block, epsilon=1e-06, weight=None, bias=None, rounding="once")'
    assert skipped.reason.endswith(f"if it is one on any input, run {line}")
    exec(line, {"nd": nd, "Block": cls})
    assert len(nd.patch(cls()).patched) == 1


def test_a_variance_that_is_divided_by_one_less_is_no_layer_norm():
    def forward(self, x):
        return centred(x) / paddle.sqrt(x.var(-1, keepdim=True) + 1e-6)

    assert (
        "is no RMSNorm or LayerNorm" in nd.patch(layer_class(forward, name="LayerNorm", width=8192)()).skipped[0].reason
    )


def test_a_found_norm_is_tried_again_on_another_rank_and_after_a_change_of_its_settings():
    layer = layer_class(lambda self, x: x * paddle.rsqrt((x * x).mean(2, keepdim=True) + 0.5) * self.gain, gain=1)()
    nd.patch(layer)
    for gain, shape in (1, [2, 3, 4, 16]), (2, [2, 3, 16]):
        layer.gain, x = gain, random_tensor(shape)
        nd.reset_stats(), forget_warnings()
        with pytest.warns(
            nd.DispatchWarning, match="runs its stock code, because on a trial input it gave other values"
        ):
            assert paddle.equal_all(layer(x), layer.__class__.forward(layer, x))
        assert not nd.stats().calls


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: centred(x) / (x.std(-1, keepdim=True) + 1e-6), "is no RMSNorm or LayerNorm"),
        (lambda self, x: normalised(x.transpose([0, 2, 1]), 1e-6).transpose([0, 2, 1]), "is no RMSNorm or LayerNorm"),
        (lambda self, x, residual: normalised(x + residual, 1e-6), "call nd.layer_norm in it"),
        (lambda self, x: self.missing_norm(x), "describe it with nd.register_layer_norm(MyLayerNorm, ...)"),
    ],
)
def test_a_norm_that_no_line_describes_is_still_named(forward, reason):
    (skipped,) = nd.patch(layer_class(forward, name="MyLayerNorm")()).skipped
    assert reason in skipped.reason


def test_other_layers_are_not_listed():
    forwards = [
        lambda self, x: x * self.weight,
        lambda self, x: paddle.distributed.all_reduce(x.mean()),
        lambda self, x: x.mean(1),
        lambda self, x: 0 * x.mean() * x,
    ]
    large = layer_class(lambda self, x: x.mean())()
    large.matrix = large.create_parameter([4, 4])
    patch = nd.patch(paddle.nn.LayerList([large, *(layer_class(forward, "weight")() for forward in forwards)]))
    assert patch.patched == patch.skipped == ()


def test_a_layer_that_is_a_norm_only_in_inference_gets_no_line():
    def forward(self, x):
        return functional.dropout(normalised(x, 1e-6), 0.5, training=self.training)

    layer = layer_class(forward, name="MyRMSNorm")()
    layer.eval()
    assert "is no RMSNorm or LayerNorm" in nd.patch(layer).skipped[0].reason


def counts(self, x):
    self.meter.calls += 1
    return normalised(x, 1e-6)


def records(self, x):
    self.meter.sizes.append(x.shape)
    return normalised(x, 1e-6)


def works_in_place(self, x):
    return x.multiply_(paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6))


@pytest.mark.parametrize("forward", [counts, records, works_in_place])
@pytest.mark.parametrize("is_registered", [False, True])
def test_a_norm_with_a_side_effect_has_it_once_a_call(forward, is_registered):
    cls = layer_class(forward)
    stock, patched, inputs = cls(), cls(), [random_tensor([2, 3, WIDTH]) for _ in range(2)]
    stock.meter, patched.meter = (SimpleNamespace(calls=0, sizes=deque()) for _ in range(2))
    if is_registered:
        nd.register_rms_norm(cls, epsilon=1e-6, weight=None)
    assert len(nd.patch(patched).patched) == is_registered
    with pytest.warns(nd.DispatchWarning, match="runs its stock code") if is_registered else contextlib.nullcontext():
        assert paddle.equal_all(stock(inputs[0]), patched(inputs[1]))
    assert (stock.meter, inputs[0].tolist()) == (patched.meter, inputs[1].tolist())


class ChoosesItsMethod(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH])
        self.chosen = self.plain

    def plain(self, x):
        return normalised(x, 1e-6) * self.weight

    def forward(self, x):
        return self.chosen(x)


class HasStaticMethod(paddle.nn.Layer):
    @staticmethod
    def scaled(x):
        return normalised(x, 1e-6)

    def forward(self, gate):
        return self.scaled(gate)


@pytest.mark.parametrize("cls", [ChoosesItsMethod, HasStaticMethod])
def test_a_norm_is_found_behind_any_kind_of_method(cls):
    assert [record.description for record in nd.patch(cls()).patched] == ["nd.rms_norm"]


WAITS = []


def wait_for_ranks(x):
    return WAITS.append(1) or paddle.distributed.all_reduce(x)


class Shared(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x):
        return wait_for_ranks(x)


helpers = ModuleType("helpers")
helpers.share = wait_for_ranks


def closing_over(share):
    return lambda self, x: share(x.mean())


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: Shared.apply(x.mean()),
        lambda self, x: helpers.share(x.mean()),
        lambda self, x: self.held(x.mean()),
        closing_over(wait_for_ranks),
    ],
)
def test_a_collective_is_not_run_wherever_the_code_keeps_it(forward):
    WAITS.clear()
    nd.patch(layer_class(forward, held=wait_for_ranks)())
    assert WAITS == []


class PreLayerNormAttention(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.scale = self.create_parameter([1])

    def forward(self, x):
        return paddle.matmul(functional.softmax(paddle.matmul(x, x, transpose_y=True) * self.scale), x)


def test_a_name_like_a_norms_does_not_keep_attention_from_being_patched():
    patch = nd.patch(PreLayerNormAttention())
    assert (len(patch.patched), patch.skipped) == (1, ())
