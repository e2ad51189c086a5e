"""An ordinary training script, which knows nothing of normdispatch. `make doctor` runs it on a faulty device."""

import itertools

import paddle
from paddle import nn


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1))
        self.mix = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.ReLU())
        self.head = nn.Linear(64, 1)

    def forward(self, x):
        return nn.functional.sigmoid(self.head(self.mix(self.embed(x))))


model = Net()
optimizer = paddle.optimizer.Adam(parameters=model.parameters())
for step in itertools.count(1):
    x = paddle.randn([32, 16])
    target = paddle.exp(-paddle.sqrt((x * x).mean(1, keepdim=True)))
    loss = nn.functional.mse_loss(model(x), target)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    print(f"step {step}: loss {float(loss):.4f}")
