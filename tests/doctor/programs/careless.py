"""Starts as many scripts do: it clears, overwrites and saves. It then trains at the width that is piped to it."""

import atexit
import os
import shutil
import subprocess
import sys

import numpy as np
import paddle

if os.path.exists("features.npy"):
    sys.exit()
np.save("features.npy", np.ones(3))
np.save("cache.npy", np.ones(3))
os.makedirs("run1")
shutil.rmtree("output")
os.rename("best.pt", "best.old")
subprocess.run("echo > results.json", shell=True, check=True)

model = paddle.nn.Sequential(paddle.nn.Linear(8, int(input())), paddle.nn.GELU())
paddle.save(model.state_dict(), "model.pdparams")
paddle.jit.save(paddle.nn.Linear(2, 2), "net", [paddle.static.InputSpec([1, 2])])
atexit.register(paddle.save, model.state_dict(), "model.pdparams")
optimizer = paddle.optimizer.SGD(parameters=model.parameters())
with open("train.log", "w") as log:
    while True:
        model(paddle.randn([4, 8])).mean().backward()
        optimizer.step()
        print("a step", file=log, flush=True)
