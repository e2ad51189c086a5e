"""The means by which attention and losses are patched, on every release of Paddle and without a model library."""

import sys
from types import SimpleNamespace

import paddle
import pytest

import normdispatch as nd
from models.comparing import assert_close, random_tensor
from normdispatch.models.decisions import full_name
from normdispatch.models.losses import DividesByCount, SelectsByCall, SelectsByIndex
from normdispatch.models.rebinding import Proxy, with_globals
from normdispatch.models.rules import LOSSES

FIRST, SECOND = "first", "second"


def both(*, separator=" "):
    return separator.join(str(word) for word in (FIRST, SECOND))


def test_a_rebound_function_sees_its_overrides_and_follows_the_rest_of_its_module(monkeypatch):
    rebound = with_globals(both, FIRST="ours")
    monkeypatch.setattr(sys.modules[__name__], "SECOND", "later")
    assert (rebound(), both()) == ("ours later", "first later")


def test_a_proxy_overrides_reads_and_passes_on_writes():
    original = SimpleNamespace(a=1, b=2)
    proxy = Proxy(original, a=10)
    proxy.b = 20
    assert (proxy.a, proxy.b, original.a, original.b) == (10, 20, 1, 20)


class Loss(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.loss_func = paddle.nn.ReLU()


class ByIndex(Loss):
    def forward(self, x):
        losses = self.loss_func(x)
        return paddle.mean(losses[losses > 0])


class ByCall(Loss):
    def forward(self, x):
        return paddle.mean(paddle.masked_select(x, x > 0))


class ByCount(Loss):
    def forward(self, x):
        return paddle.sum(self.loss_func(x)) / (x > 0).astype("float32").sum()


FIXES = {ByIndex: SelectsByIndex(), ByCall: SelectsByCall(), ByCount: DividesByCount()}


@pytest.mark.parametrize("cls", FIXES)
@pytest.mark.parametrize("full_graph", [None, True, False], ids=["eager", "ast", "sot"])
def test_a_fixed_average_keeps_its_value_and_is_zero_over_nothing(cls, full_graph, monkeypatch):
    monkeypatch.setitem(LOSSES, full_name(cls), FIXES[cls])
    loss, x = cls(), random_tensor([4, 5])
    expected = loss(x)
    assert len(nd.patch(loss).patched) == 1
    if full_graph is not None:
        paddle.jit.to_static(loss, full_graph=full_graph)
    assert_close(loss(x), expected)

    negative = -x.abs()
    negative.stop_gradient = False
    zero = loss(negative)
    zero.backward()
    assert float(zero) == 0
    assert not negative.grad.numpy().any()
