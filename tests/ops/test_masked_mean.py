import numpy as np
import paddle
import pytest

import normdispatch as nd
from support.tensors import assert_close, tensor


@pytest.mark.parametrize("count", [3, 0])
def test_the_mean_of_nothing_is_an_attached_zero(count):
    weight = tensor([2.0], trainable=True)
    losses = tensor(np.ones(count)) * weight
    loss = nd.masked_mean(losses, tensor(np.zeros(count), "bool"))
    loss.backward()
    assert (loss.shape, loss.item(), weight.grad.tolist()) == ([], 0, [0])


@pytest.mark.parametrize("backend", ["cpu", "composed"])
def test_no_value_is_read_once_the_kernel_has_passed(monkeypatch, backend):
    nd.configure(backends=[backend])

    def step(mask):
        nd.masked_mean(tensor([1, 2, 6], trainable=True), tensor(mask, "bool")).backward()

    step([1, 0, 1])
    for method in ("numpy", "item", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(paddle.Tensor, method, None)
    monkeypatch.setattr("normdispatch.verify.guard.read_elements", None)
    step([0, 0, 0])
    assert nd.stats().backward_calls == {("masked_mean", backend): 2}


def test_second_order():
    x = tensor([1, 2, 6], "float64", trainable=True)
    mean = nd.masked_mean(x * x, tensor([1, 0, 1], "int64"))
    (first,) = paddle.grad(mean * mean, x, create_graph=True)
    assert_close(first, [37, 0, 222])
    assert_close(paddle.grad(first.sum(), x)[0], [51, 0, 121])


@pytest.mark.parametrize(
    ("mask", "error", "words"),
    [
        (paddle.ones([3]), ValueError, "mask must have the rank of values"),
        (paddle.ones([3, 2]), ValueError, r"broadcast to its shape \[3, 1\]"),
        (None, TypeError, "mask must be a paddle.Tensor"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(mask, error, words):
    with pytest.raises(error, match=words):
        nd.masked_mean(paddle.ones([3, 1]), mask)
