"""On the device acme, which lacks `contiguous`, `patch` names `enable`, and that cures the model."""

import paddle
import pytest

import normdispatch as nd

model = paddle.nn.Linear(2, 2)
with pytest.warns(nd.DispatchWarning, match="acme .* nd.enable"):
    print(nd.patch(model))
with pytest.raises(RuntimeError, match="contiguous"):
    model(model.weight.transpose([1, 0]) + 1)

paddle.set_device("cpu")
assert len(nd.patch(model).notes) == 1
assert nd.patch(paddle.nn.Linear(2, 2)).notes == ()

paddle.set_device("acme")
nd.enable()
assert nd.patch(model).notes == ()
assert model(model.weight.transpose([1, 0]) + 1).shape == [2, 2]
