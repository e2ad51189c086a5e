"""Trains each named model of the zoo for a step. One optimizer holds them all, so that a run reaches every one."""

import sys

import paddle

from models import zoo

models = {name: zoo.build(name) for name in sys.argv[1:]}
optimizer = paddle.optimizer.AdamW(parameters=[it for model in models.values() for it in model.parameters()])
while True:
    for name, model in models.items():
        model.train()
        zoo.loss_of(zoo.ZOO[name].run(model, zoo.TINY)).backward()
    optimizer.step()
    optimizer.clear_grad()
