"""Read the stored files, and run a model as it was run when its results were stored."""

import json
import pickle
from pathlib import Path

import numpy as np
import paddle

from models.accuracy import assert_as_accurate

FILES = Path(__file__).with_name("files")
SHAPES = {"batch_norm_net": (4, 3, 2, 2), "registered_norms": (3, 8), "our_layers": (6, 8)}
TOKENS = [[3, 14, 1, 5, 9, 2], [6, 5, 3, 5, 8, 9]]


def _tensor(data, dtype, place, requires_grad):
    return paddle.to_tensor(data, dtype, place, stop_gradient=not requires_grad)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        # Paddle before 3.3 cannot pickle a parameter, so it lacks the function that rebuilds one.
        if name == "_rebuild_tensor" and not hasattr(paddle.base.dygraph.math_op_patch, name):
            return _tensor
        return super().find_class(module, name)


def load_pickle(name):
    with (FILES / f"{name}.pickle").open("rb") as file:
        return _Unpickler(file).load()


def load_json(name):
    return json.loads((FILES / f"{name}.json").read_text())


def train_then_evaluate(model, shape):
    """The output in eval mode depends on the running statistics that the training step wrote."""
    x = paddle.to_tensor(np.sin(np.arange(np.prod(shape)) ** 2).reshape(shape).astype("float32")).astype("float32")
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
