"""A script for the doctor. Each run is ended before it saves, which gives the diagnosis a note."""

import os

import paddle

paddle.save(paddle.nn.GELU()(paddle.to_tensor([0.5, 1.0, 2.0])), os.devnull)
