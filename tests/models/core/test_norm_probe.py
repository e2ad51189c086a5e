"""A layer of an unknown class is judged by what it computes."""

from collections import deque
from types import ModuleType, SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle.nn import functional

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import WIDTH, random_tensor
from models.core.imitation import normalised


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
    (
        layer_class(lambda self, x: normalised(x, self.tiny) * self.g, "g", rate=0.1, tiny=1e-6),
        'nd.register_rms_norm(Block, epsilon="tiny", weight="g", bias=None, rounding="input")',
    ),
    (
        layer_class(lambda self, x: (normalised(x.astype("float32"), 1e-12) * (1 + self.g)).astype(x.dtype), "g"),
        'nd.register_rms_norm(Block, epsilon=1e-12, weight="g", bias=None, rounding="once", weight_offset=1.0)',
    ),
    (
        layer_class(lambda self, x: normalised(x, 0.25), name="MyLayerNorm"),
        'nd.register_rms_norm(MyLayerNorm, epsilon=0.25, weight=None, bias=None, rounding="once")',
    ),
    (
        layer_class(lambda self, x: normalised(centred(x), self.eps) * self.b + self.a, "a", "b", eps=1e-5),
        'nd.register_layer_norm(Block, epsilon="eps", weight="b", bias="a", rounding="input")',
    ),
    (
        layer_class(lambda self, x: functional.layer_norm(x, self.size), size=[WIDTH]),
        'nd.register_layer_norm(Block, epsilon=1e-05, weight=None, bias=None, rounding="once")',
    ),
    (
        OwnForward,
        'nd.register_layer_norm(OwnForward, epsilon="_epsilon", weight="weight", bias="bias", rounding="weight")',
    ),
]


@pytest.mark.parametrize(("cls", "line"), NORMS)
def test_the_summary_has_the_line_that_gets_a_norm_patched(cls, line):
    layer = cls()
    x = random_tensor([2, 3, WIDTH]) + 1
    (skipped,) = nd.patch(layer).skipped
    assert skipped.reason.endswith(f"to patch it, run {line}")
    stock = StockRun(layer, lambda it: it(x.astype("float32")))

    exec(line, {"nd": nd, cls.__name__: cls})
    assert len(nd.patch(layer).patched) == 1
    stock.assert_matches(layer(x))
    assert sum(nd.stats().calls.values()) == 1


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


def test_other_layers_are_not_listed_and_few_are_run():
    runs = []
    forwards = [
        lambda self, x: runs.append("no statistics") or x * self.weight,
        lambda self, x: runs.append("ranks") or paddle.distributed.all_reduce(x.mean()),
        lambda self, x: runs.append("pooling") or x.mean(1),
        lambda self, x: runs.append("constant") or 0 * x.mean() * x,
    ]
    large = layer_class(lambda self, x: runs.append("large") or x.mean())()
    large.matrix = large.create_parameter([4, 4])
    model = paddle.nn.LayerList([large, *(layer_class(forward, "weight")() for forward in forwards)])
    assert nd.patch(model).skipped == ()
    assert runs == ["pooling", "constant"]


def test_a_layer_that_is_a_norm_only_in_inference_gets_no_line():
    def forward(self, x):
        return functional.dropout(normalised(x, 1e-6), 0.5, training=self.training)

    layer = layer_class(forward, name="MyRMSNorm")()
    layer.eval()
    assert "is no RMSNorm or LayerNorm" in nd.patch(layer).skipped[0].reason


def test_a_trial_changes_nothing_that_the_layer_holds():
    def forward(self, x):
        self.total += self.generator.random()
        self.meter.calls += 1
        self.history["sizes"].append(x.shape)
        self.recent.append(x.shape)
        return normalised(x, 1e-6)

    held = {"total": np.zeros(1), "meter": SimpleNamespace(calls=0), "history": {"sizes": []}, "recent": deque()}
    layer = layer_class(forward, generator=np.random.default_rng(0), **held)()
    layer.meter.owner = layer.history["owner"] = layer
    layer.history["itself"] = layer.history
    assert "computes an RMSNorm" in nd.patch(layer).skipped[0].reason
    assert (layer.total[0], layer.meter.calls, layer.history["sizes"], len(layer.recent)) == (0, 0, [], 0)
    assert layer.generator.random() == np.random.default_rng(0).random()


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
    assert "computes an RMSNorm" in nd.patch(cls()).skipped[0].reason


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
