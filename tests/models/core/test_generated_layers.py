"""A patched layer does what the stock one does, on layers that are written at random."""

import importlib.util

import numpy as np
import paddle
import pytest

import normdispatch as nd
from models.core.generated_layers import source
from models.language_models import calls_of
from normdispatch.verify.tolerances import tolerance
from support.tensors import normal, tensor

LAYERS_IN_A_TEST = 60


def observe(model, call):
    """Return all that a user can see of one call and its backward. The third call infers."""
    shapes = *[(2, 3, 5, 4)] * 3, (2, 1, 5, 5)
    inputs = [tensor(normal(*shape, seed=4 * call + index)) for index, shape in enumerate(shapes)]
    for it in inputs[:3]:
        it.stop_gradient = False
    with paddle.set_grad_enabled(call != 2):
        outputs = model(*inputs, flag=call % 2 == 1)
    watched = [*outputs, model.inner.kept]
    in_graph = [it for it in watched if it is not None and not it.stop_gradient]
    for it in in_graph:
        it.retain_grads()
    if not outputs[0].stop_gradient:
        (outputs[0] * tensor(normal(*outputs[0].shape, seed=99))).sum().backward()
    held = *watched, *inputs, *model.parameters(), *model.buffers(), *model.inner.log
    seen = [(type(it), it.stop_gradient, it.numpy().copy()) for it in held if it is not None]
    leaves = *in_graph, *inputs, *model.parameters()
    return seen + [(None, None, np.empty(0) if it.grad is None else it.grad.numpy().copy()) for it in leaves]


def compare(seed, folder):
    text, sublayers = source(seed)
    (file := folder / f"layer{seed}.py").write_text(text)
    spec = importlib.util.spec_from_file_location(file.stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    stock, patched = ((paddle.seed(seed), module.Parent(sublayers))[1] for _ in range(2))
    assert nd.patch(patched).patched
    for call in range(4):
        try:
            expected = observe(stock, call)
        except (RuntimeError, ValueError):  # Paddle refuses some writes in place.
            return
        actual = observe(patched, call)
        assert [(*it[:2], it[2].shape) for it in actual] == [(*it[:2], it[2].shape) for it in expected]
        for (*_, ours), (*_, theirs) in zip(actual, expected, strict=True):
            # A key's bias has a gradient of zero, but for rounding.
            allowed = tolerance("float32").guard * np.abs(theirs).max(initial=0.1)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=allowed)


@pytest.mark.filterwarnings("ignore:.*Tensor.grad")
@pytest.mark.parametrize(
    "first",
    [
        *range(0, 300, LAYERS_IN_A_TEST),
        *(pytest.param(it, marks=pytest.mark.large) for it in range(300, 6000, LAYERS_IN_A_TEST)),
    ],
)
def test_a_generated_layer_is_the_same_patched(first, tmp_path):
    failures = {}
    for seed in range(first, first + LAYERS_IN_A_TEST):
        try:
            compare(seed, tmp_path)
        except Exception as error:
            failures[seed] = f"{source(seed)[0].partition('mask * 1')[2]}{error!r:.600}"
    assert not failures, f"seeds {list(failures)}:{next(iter(failures.values()))}"
    assert min(calls_of("attention"), calls_of("attention.matmul")) > LAYERS_IN_A_TEST / 4
    assert not nd.stats().fallbacks
