"""Compare the gradients under DataParallel with those of one process."""

import paddle

import normdispatch as nd
from support.tensors import assert_close, normal, tensor, values


def loss(model, rank):
    y = model(tensor(normal(4, 6, seed=rank)))
    return nd.masked_mean(y * y, tensor([[1], [0], [1], [1]]) * rank)


alone = nd.nn.RMSNorm(6, bias_attr=True)
(loss(alone, 1) / 2).backward()
together = nd.nn.RMSNorm(6, bias_attr=True)
wrapped = paddle.DataParallel(together)
for _ in range(3):
    together.clear_gradients()
    loss(wrapped, paddle.distributed.get_rank()).backward()
    assert_close(together.weight.grad, values(alone.weight.grad))
    assert_close(together.bias.grad, values(alone.bias.grad))
assert nd.stats().backward_calls["rms_norm", "cpu"] == 4
