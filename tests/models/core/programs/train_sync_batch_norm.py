"""One training step of a patched SyncBatchNorm on the device npu, against values worked out from the formula."""

import paddle

import normdispatch as nd
from support.tensors import assert_close, tensor

layer, x = paddle.nn.SyncBatchNorm(1), tensor([[1], [3]], trainable=True)
nd.patch(layer)
y = layer(x)
y.backward(tensor([[0], [1]]))
results = y, x.grad, layer.weight.grad, layer.bias.grad, layer._mean, layer._variance
assert {str(result.place) for result in results} == {"Place(npu:0)"}
expected = [[-0.999995], [0.999995]], [[-5e-6], [5e-6]], [0.999995], [1], [0.2], [1]
for result, right in zip(results, expected, strict=True):
    assert_close(result, right, scale=[1] * result.size)
assert ("batch_norm.normalise", "host") in nd.stats().calls
