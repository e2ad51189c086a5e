"""The corrections of losses, on every release of Paddle and without a model library."""

import paddle
import pytest

import normdispatch as nd
from models.comparing import assert_close, random_tensor
from normdispatch.models.corrections import DIVISION_BY_COUNT, MEAN_OF_SELECTION
from normdispatch.models.libraries import ROWS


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


FIXES = {ByIndex: MEAN_OF_SELECTION, ByCall: MEAN_OF_SELECTION, ByCount: DIVISION_BY_COUNT}


@pytest.mark.parametrize("cls", FIXES)
@pytest.mark.parametrize("full_graph", [None, True, False], ids=["eager", "ast", "sot"])
def test_a_fixed_average_keeps_its_value_and_is_zero_over_nothing(cls, full_graph, monkeypatch):
    monkeypatch.setitem(ROWS, f"{cls.__module__}.{cls.__name__}", FIXES[cls])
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
