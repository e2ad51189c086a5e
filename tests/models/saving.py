"""Run a model that `jit.save` wrote, in a process that cannot import normdispatch."""

from pathlib import Path

import numpy as np
import paddle

from support.processes import run_python


def run_without_normdispatch(prefix, x):
    np.save(f"{prefix}.input.npy", x.numpy())
    run_python(Path(__file__).with_name("programs") / "run_saved_model.py", arguments=[prefix])
    return paddle.to_tensor(np.load(f"{prefix}.output.npy"))
