"""Read the stored files, and run a model as it was run when its results were stored."""

import json
import pickle
from pathlib import Path

import numpy as np
import paddle

from models.accuracy import assert_as_accurate

FILES = Path(__file__).with_name("files")
RELEASES = sorted(folder.name for folder in FILES.iterdir())
SHAPES = {"batch_norm_net": (4, 3, 2, 2), "registered_norms": (3, 8), "our_layers": (6, 8)}
TOKENS = [[3, 14, 1, 5, 9, 2], [6, 5, 3, 5, 8, 9]]


def _tensor(data, dtype, place, requires_grad):
    return paddle.to_tensor(data, dtype, place, stop_gradient=not requires_grad)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file, lend):
        super().__init__(file)
        self._lend = lend

    def find_class(self, module, name):
        # Paddle before 3.3 cannot pickle a parameter, so it lacks the function that rebuilds one.
        if name == "_rebuild_tensor" and not hasattr(paddle.base.dygraph.math_op_patch, name):
            return _tensor
        return self._lend(f"{module}.{name}") or super().find_class(module, name)


def load_pickle(name, lend=lambda path: None):
    """`lend` may supply a library's class whose module cannot be imported on a CPU."""
    with (FILES / f"{name}.pickle").open("rb") as file:
        return _Unpickler(file, lend).load()


def load_json(name):
    return json.loads((FILES / f"{name}.json").read_text())


def wave(*shape, phase=0):
    """Unlike random numbers, these are the same under any NumPy. The second cast lets `run_in_float64` widen them."""
    values = np.sin(np.arange(np.prod(shape)) ** 2 + phase).reshape(shape)
    return paddle.to_tensor(values.astype("float32")).astype("float32")


def train_then_evaluate(model, shape):
    """The output in eval mode depends on the running statistics that the training step wrote."""
    x = wave(*shape)
    model.train()
    trained = model(x)
    model.eval()
    return paddle.stack([trained, model(x)])


def logits(model):
    # The libraries read this attribute, which Paddle's pickle drops from any model, patched or not.
    model.lm_head.weight.is_distributed = False
    return model(paddle.to_tensor(TOKENS), return_dict=True).logits


def assert_gives_the_stored_result(name, result):
    stored = load_json(f"{name}_results")
    assert_as_accurate(result.numpy(), np.array(stored["stock"]), np.array(stored["float64"]), name)
