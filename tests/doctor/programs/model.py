"""Uses a small model in the way that its first argument names. It knows nothing of normdispatch."""

import itertools
import sys

import paddle
from paddle import nn

way, *rest = sys.argv[1:]
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4))
if way in ("sot", "ast"):
    model = paddle.jit.to_static(model, full_graph=way == "ast")

if way == "export":
    paddle.jit.save(model, rest[0], input_spec=[paddle.static.InputSpec([None, 8], "float32")])
elif way == "infer":
    with paddle.no_grad():
        while True:
            print(model(paddle.randn([4, 8])).numpy())
else:
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for _ in itertools.count():
        model(paddle.randn([4, 8])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        if way == "save":
            paddle.save(model.state_dict(), rest[0])
