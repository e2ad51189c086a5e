"""Layers that use Python or Paddle in uncommon ways do the same patched as stock."""

import contextlib
import copy
import functools
import itertools
import sys
import threading
import typing
import warnings
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional as F

import normdispatch as nd
from models.zoo import loss_of, values
from normdispatch.verify.tolerances import tolerance

SHARED = SimpleNamespace(gain=1.0)


def trained(*shape, seed=0):
    x = values(*shape, seed=seed).detach()
    x.stop_gradient = False
    return x


def two_steps(layer):
    seen = []
    for seed in range(2):
        result = layer(x := trained(2, 2, 4, 8, seed=seed))
        loss_of(paddle.utils.flatten(result)[0]).backward()
        seen += result, x.grad
    return seen


def assert_same(make, run=two_steps):
    paddle.seed(0)
    expected = paddle.utils.flatten(run(make()))
    paddle.seed(0)
    patch = nd.patch(layer := make())
    assert not [it for it in patch.skipped if "could not be examined" in it.reason]
    for theirs, ours in zip(expected, paddle.utils.flatten(run(layer)), strict=True):
        assert type(ours) is type(theirs)
        if isinstance(theirs, paddle.Tensor):
            allowed = tolerance("float32").guard * np.abs(theirs.numpy()).max()
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=0, atol=allowed)
        else:
            assert ours == theirs


def layer_of(forward, *bases, **members):
    """Its attributes are made afresh for each instance."""

    def make():
        layer = cls()
        for name, member in members.items():
            setattr(layer, name, member())
        return layer

    cls = type(forward.__name__, bases or (nn.Layer,), {"forward": forward})
    return make


def weights_of(x):
    return F.softmax(paddle.matmul(x, x, transpose_y=True) * 0.3)


class Attention(nn.Layer):
    def forward(self, x):
        weights = weights_of(x)
        return weights @ x, weights


class AttrDict(dict):
    def __getattr__(self, name):
        return self[name]


def maybe_recompute(layer, x):
    return recompute(layer, x) if layer.training else layer(x)


class Caller(nn.Layer):
    config = AttrDict(scale=0.3)

    def __init__(self):
        super().__init__()
        self.attention, self.is_first, self.keeps, self.table = Attention(), True, False, {F.relu: 0.5}

    def run(self, x):
        return self.attention(x)

    def prefill(self, x):
        self.is_first = False
        weights = weights_of(x)
        return weights @ x, weights

    def toggle(self):
        self.keeps = not self.keeps

    def precompute(self, activation):
        return self.table[activation]


def recomputes_a_layer(self, x):
    out, _ = recompute(self.attention, x)
    return out


def recomputes_a_bound_forward(self, x):
    return recompute(self.attention.forward, x)[0]


def recomputes_a_method_and_asks_for_a_shape(self, x):
    out, weights = recompute(self.run, x)
    return out / weights.shape[-1]


def recomputes_and_tests_for_none(self, x):
    out, weights = recompute(self.run, x, use_reentrant=False)
    return out if weights is None else out * 2


def has_its_own_recompute(self, x):
    out, _ = maybe_recompute(self.attention, x)
    return weights_of(out) @ x * self.precompute(F.relu)


def changes_the_flag_that_chose_the_call(self, x):
    return self.prefill(x) if self.is_first else (x * 2, None)


def changes_a_flag_after_the_call(self, x):
    result = self.attention(x)
    self.toggle()
    if self.keeps:
        return result
    return result[0]


def has_the_weights_as_a_default(self, x):
    weights = weights_of(x)

    def kept(weights=weights):
        return [weights]

    return weights @ x, kept()


def suppresses_an_error(self, x):
    weights = weights_of(x)
    out = weights @ x
    with contextlib.suppress(AttributeError):
        weights = self.cached
    return out, paddle.grad(out.sum(), weights, retain_graph=True)


def reads_a_dict_by_attributes(self, x):
    return F.softmax(paddle.matmul(x, x, transpose_y=True) * Caller.config.scale) @ x


def recomputing(forward):
    reason = "stock recompute raises if one result is computed from another"
    return pytest.param(forward, marks=pytest.mark.skipif(paddle.__version__ < "3.2", reason=reason))


@pytest.mark.parametrize(
    "forward",
    [
        recomputing(recomputes_a_layer),
        recomputing(recomputes_a_bound_forward),
        recomputing(recomputes_a_method_and_asks_for_a_shape),
        recomputes_and_tests_for_none,
        recomputing(has_its_own_recompute),
        changes_the_flag_that_chose_the_call,
        changes_a_flag_after_the_call,
        has_the_weights_as_a_default,
        suppresses_an_error,
        reads_a_dict_by_attributes,
    ],
)
def test_a_caller_of_attention(forward):
    assert_same(layer_of(forward, Caller))


class Pooling(nn.Layer):
    def __init__(self):
        super().__init__()
        self.query = self.create_parameter([1, 1, 8])

    def forward(self, x):
        return F.dropout(F.softmax(paddle.matmul(self.query, x.detach(), transpose_y=True)), 0.5) @ x


def test_recompute_replays_the_dropout_of_one_query():
    nd.patch(layer := Pooling())
    for seed in range(3):
        out = recompute(layer, x := trained(2, 6, 8, seed=seed))
        out.sum().backward()
        # The output is linear in x, so the two are equal if both passes dropped the same weights.
        assert float((x.grad * x).sum()) == pytest.approx(float(out.sum()), rel=tolerance("float32").guard)


class Halved(nn.Layer):
    @staticmethod
    def forward(x):
        return x * 0.5


class BuiltLate(nn.Layer):
    def _build_once(self, x):
        self.offset = values(*x.shape[-2:]).detach()

    def forward(self, x):
        return x + self.offset


class Doubled(nn.Identity):
    @functools.wraps(nn.Identity.forward)
    def forward(self, x):
        return x * 2


class Frozen(nn.Identity):
    forward = paddle.no_grad()(nn.Sigmoid.forward)
    _name = name = None


def has_a_sublayer_between(self, x):
    return F.softmax(self.between(paddle.matmul(x, x, transpose_y=True))) @ x


@pytest.mark.parametrize("cls", [Halved, BuiltLate, Doubled, Frozen])
def test_a_sublayer_between_the_steps(cls):
    assert_same(layer_of(has_a_sublayer_between, between=cls))


class Static(nn.Layer):
    @staticmethod
    def forward(x):
        return weights_of(x) @ x


class Mixin(typing.Generic[typing.AnyStr]):
    def forward(self, x):
        return weights_of(x) @ x


class Mixed(Mixin[str], nn.Layer):
    pass


class Locked(Attention):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def __reduce__(self):
        return Locked, ()


class Counting(nn.Layer):
    def forward(self, x):
        type(self).calls += 1
        warnings.warn("counted", stacklevel=1)
        return weights_of(x) @ x


def counted(layer):
    Counting.calls = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        two_steps(layer)
    return Counting.calls, [(it.filename, it.lineno) for it in caught]


@pytest.mark.parametrize(
    ("cls", "run"),
    [(Static, two_steps), (Mixed, two_steps), (Locked, lambda it: two_steps(copy.deepcopy(it))), (Counting, counted)],
)
def test_a_class_that_is_built_unusually(cls, run):
    assert_same(cls, run)


class Norm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([8], default_initializer=nn.initializer.Normal())
        self.eps = 1e-6


def normalised(x, epsilon=1e-6):
    return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)


def plain(self, x):
    return normalised(x, self.eps) * self.weight


def gain_in_a_dict(self, x):
    return plain(self, x) * self.config["gain"]


def gain_in_an_object(self, x):
    return plain(self, x) * self.config.gain


def gain_in_a_numpy_number(self, x):
    return plain(self, x) * self.gain


def gain_in_a_global(self, x):
    return plain(self, x) * SHARED.gain


@pytest.mark.filterwarnings("ignore::normdispatch.DispatchWarning")
@pytest.mark.parametrize(
    ("forward", "set_gain"),
    [
        (gain_in_a_dict, lambda layer, gain: setattr(layer, "config", {"gain": gain})),
        (gain_in_an_object, lambda layer, gain: setattr(layer, "config", SimpleNamespace(gain=gain))),
        (gain_in_a_numpy_number, lambda layer, gain: setattr(layer, "gain", np.float64(gain))),
        (gain_in_a_global, lambda layer, gain: setattr(SHARED, "gain", gain)),
    ],
)
def test_a_norm_is_tried_again_when_a_setting_changes(forward, set_gain):
    layer, x = layer_of(forward, Norm)(), values(2, 8)
    set_gain(layer, 1.0)
    assert nd.patch(layer).patched
    first = layer(x).numpy()
    assert nd.stats().calls["rms_norm", "cpu"] == 1
    set_gain(layer, 2.0)
    np.testing.assert_allclose(layer(x).numpy(), 2 * first, rtol=tolerance("float32").guard)


def truncates(self, x):
    return plain(self, x[:, :4])


def divides_by_its_width(self, x):
    return x * paddle.rsqrt(x.pow(2).sum(-1, keepdim=True) / self.width + 1e-6)


def has_an_epsilon_for_each_dtype(self, x):
    return normalised(x, 1e-12 if x.dtype == paddle.float64 else self.eps) * self.weight.astype(x.dtype)


def notes_lengths(self, x):
    self.lengths.add(x.shape[1])
    return plain(self, x)


def counts_calls(self, x):
    next(self.calls)
    return plain(self, x)


def takes_the_size_of_its_weight(self, x):
    return normalised(x, self.eps) * self.weight.abs()


def registered(make):
    nd.register_rms_norm(type(make()), epsilon="eps")
    return make


@pytest.mark.filterwarnings("ignore::normdispatch.DispatchWarning")
@pytest.mark.parametrize(
    ("make", "run"),
    [
        (layer_of(truncates, Norm), lambda it: it(values(2, 9, 8))),
        (layer_of(divides_by_its_width, width=lambda: 8), lambda it: [it(values(2, 3, width)) for width in (8, 32)]),
        (layer_of(has_an_epsilon_for_each_dtype, Norm), lambda it: it(values(2, 3, 8).astype("float64") / 1000)),
        (layer_of(notes_lengths, Norm, lengths=set), lambda it: (it(values(2, 7, 8)), sorted(it.lengths))),
        (layer_of(counts_calls, Norm, calls=itertools.count), lambda it: (it(values(2, 8)), next(it.calls))),
        (registered(layer_of(takes_the_size_of_its_weight, Norm)), two_steps),
    ],
)
def test_a_layer_that_is_almost_a_norm(make, run):
    assert_same(make, run)


def casts_first(self, x):
    return plain(self, paddle.cast(x, "float32"))


@pytest.mark.parametrize(
    ("make", "axes"),
    [
        (layer_of(casts_first, Norm), None),
        (lambda: nn.LayerNorm(8), [0, 2, 1]),
        (lambda: nn.GroupNorm(2, 8), [0, 2, 1]),
        (lambda: nn.BatchNorm1D(8), [0, 2, 1]),
    ],
)
def test_an_input_of_which_stock_keeps_a_copy_may_change(make, axes):
    def run(layer):
        x = (leaf := trained(2, 8, 8)) * 1
        loss_of(x.add_(layer(x.transpose(axes) if axes else x))).backward()
        return leaf.grad

    assert_same(make, run)


def test_first_calls_in_several_threads_leave_the_warning_filters_alone():
    nd.patch(layer := layer_of(plain, Norm)())
    threads = [threading.Thread(target=layer, args=[values(*[2] * rank, 8)]) for rank in (1, 3, 4, 5)]
    filters, interval = list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for step in threading.Thread.start, threading.Thread.join:
            list(map(step, threads))
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == filters
    assert nd.stats().calls["rms_norm", "cpu"] == len(threads)
