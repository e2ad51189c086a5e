"""Trains a deep model with dropout, on random data from a shuffling loader with a worker."""

import numpy as np
import paddle
from paddle import nn


class Samples(paddle.io.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return np.random.randn(6, 32).astype("float32") + index / 64, index % 4


layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, activation="gelu")
model = nn.Sequential(nn.TransformerEncoder(layer, 12), nn.Flatten(), nn.Linear(6 * 32, 4))
optimizer = paddle.optimizer.AdamW(parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1.0))
for x, label in paddle.io.DataLoader(Samples(), batch_size=8, shuffle=True, num_workers=1):
    loss = nn.functional.cross_entropy(model(x + paddle.randn(x.shape) / 10), label)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    print(loss.item())
