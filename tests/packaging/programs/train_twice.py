"""Train twice, and print as JSON the calls in each direction and each backend's reason."""

import json

import normdispatch as nd
from support.rms_norm import DX, X, Y
from support.tensors import assert_close, tensor

for _ in range(2):
    x, weight = tensor(X, trainable=True), tensor([1, 1])
    y = nd.rms_norm(x, weight)
    y.sum().backward()
    assert_close(y, Y)
    assert_close(x.grad, DX, scale=1 / Y)
stats = nd.stats()
counts = [[[*key, count] for key, count in calls.items()] for calls in (stats.calls, stats.backward_calls)]
print(json.dumps([*counts, dict(nd.explain(nd.rms_norm, x, weight).candidates)]))
