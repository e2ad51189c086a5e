"""The attention kernels give the same bits however a call is split or stored."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dispatch import plan
from normdispatch.dtypes import FLOATS, LARGEST
from support.tensors import normal, tensor


@pytest.fixture(autouse=True)
def only_the_fused_kernel():
    nd.configure(verify="off")
    yield
    assert {*nd.stats().calls, *nd.stats().backward_calls} == {("attention", "cpu")}


def operands(queries, keys, heads, key_heads, dim, dtype="float32", trainable=False, batch=1):
    shapes = {"query": (queries, heads), "key": (keys, key_heads), "value": (keys, key_heads)}
    return {
        name: tensor(normal(batch, *shape, dim, seed=seed), dtype, trainable)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def bits(**arguments):
    """Those of y and of every gradient."""
    paddle.seed(0)
    y = nd.attention(**arguments)
    trained = [it for it in arguments.values() if isinstance(it, paddle.Tensor) and not it.stop_gradient]
    gradients = paddle.grad([y], trained, [tensor(normal(*y.shape, seed=9)).astype(y.dtype)]) if trained else []
    return [result.numpy().tobytes() for result in (y, *gradients)]


def assert_same_on_any_thread_count(**arguments):
    nd.configure(num_threads=1)
    expected = bits(**arguments)
    for num_threads in (2, 3, 7):
        nd.configure(num_threads=num_threads)
        assert bits(**arguments) == expected


@pytest.mark.parametrize(("heads", "key_heads"), [(3, 1), (17, 17)])
def test_the_thread_count_changes_no_bit_in_training(isa, heads, key_heads):
    queries = 1500 // heads
    assert_same_on_any_thread_count(
        **operands(queries, 500, heads, key_heads, 40, trainable=True),
        mask=tensor(normal(1, 1, queries, 500), trainable=True),
        sinks=tensor(normal(heads), trainable=True),
        causal=True,
        dropout=0.1,
    )


def test_the_thread_count_changes_no_bit_under_masks_that_skip_blocks(isa):
    keep = np.tri(500, dtype=bool) & (np.arange(500) >= 130)
    mask = tensor(np.where(keep, 0, -LARGEST["float32"])[None, None])
    assert_same_on_any_thread_count(**operands(500, 500, 3, 1, 40, trainable=True), mask=mask)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("queries", [1, 3])
def test_the_thread_count_changes_no_bit_in_decoding(isa, queries, dtype):
    keep = np.arange(1500) >= 37 * np.arange(12).reshape(1, 12, 1, 1)
    arguments = operands(queries, 1500, 12, 6, 64, dtype)
    assert_same_on_any_thread_count(**arguments, mask=tensor(keep, "bool"), causal=True)


@pytest.mark.parametrize("queries", [1, 70])
def test_a_sequence_does_not_depend_on_the_others_in_its_batch(isa, queries):
    arguments = operands(queries, 300, 4, 2, 24, batch=3)
    together = nd.attention(**arguments, causal=True).numpy()
    for index in range(3):
        alone = {name: paddle.to_tensor(it.numpy()[index : index + 1]) for name, it in arguments.items()}
        assert bits(**alone, causal=True) == [together[index].tobytes()]


def test_a_frozen_input_changes_no_bit_of_the_other_gradients(isa):
    arguments = operands(1100, 150, 2, 1, 24, trainable=True)
    y, *gradients = bits(**arguments)
    for name, gradient in zip(arguments, gradients, strict=True):
        assert bits(**{other: it if other == name else it.detach() for other, it in arguments.items()}) == [y, gradient]


def among_nans(array, dtype, steps, order=(0, 1, 2, 3)):
    """A view with these values, of a larger tensor whose axes lie in memory in this order."""
    index = tuple(slice(1, 1 + size * step, step) for size, step in zip(array.shape, steps, strict=True))
    whole = np.full([it.stop + 1 for it in index], np.nan)
    whole[index] = array
    view = tensor(np.ascontiguousarray(whole.transpose(order)), dtype).transpose(np.argsort(order).tolist())[index]
    assert not view.is_contiguous()
    return view


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("queries", [1, 30])
def test_views_are_read_in_place_whatever_their_strides(isa, dtype, queries, monkeypatch):
    monkeypatch.setattr(plan, "make_contiguous", lambda _: pytest.fail("an operand was copied"))
    layouts = [((1, 1, 1, 1), (0, 1, 2, 3)), ((1, 1, 1, 1), (0, 2, 1, 3)), ((1, 2, 1, 1), (1, 0, 2, 3))]
    layouts += [((1, 1, 2, 2), (0, 1, 2, 3)), ((1, 1, 1, 1), (0, 2, 3, 1))]
    for dim in (32, 20):
        shapes = {"query": (2, queries, 4, dim), "key": (2, 270, 2, dim), "value": (2, 270, 2, dim)}
        arrays = {name: normal(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
        expected = bits(**{name: tensor(array, dtype) for name, array in arrays.items()}, causal=True)
        # The calls share a plan, and each operand takes another layout each time.
        for turn in range(len(layouts)):
            views = {
                name: among_nans(array, dtype, *layouts[turn - index])
                for index, (name, array) in enumerate(arrays.items())
            }
            assert bits(**views, causal=True) == expected


def test_views_that_train_give_the_same_gradients(isa):
    arguments = operands(30, 70, 4, 2, 24, trainable=True)
    views = {name: among_nans(it.numpy(), "float32", (1, 2, 1, 1), (0, 2, 1, 3)) for name, it in arguments.items()}
    for view in views.values():
        view.stop_gradient = False
    assert bits(**views) == bits(**arguments)
