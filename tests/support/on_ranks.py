"""Checks that run on every rank of a job."""

import contextlib

import numpy as np
import paddle.distributed as dist

import normdispatch as nd
from normdispatch.dtypes import compute_dtype, round_values
from normdispatch.ops.batch_norm.cases import expected_results
from support.tensors import assert_close, normal, tensor, values

RANK = dist.get_rank()


@contextlib.contextmanager
def counted_collectives():
    sizes, all_gather = [], dist.all_gather
    dist.all_gather = lambda received, sent, group: sizes.append(sent.shape[0] * 4) or all_gather(received, sent, group)
    try:
        yield sizes
    finally:
        dist.all_gather = all_gather


def check_against_one_process(batches, channels=3, dtype="float32", frozen=(), centre=0.5, group=None, last=False):
    """Each rank takes its share of one batch, and must get its share of the whole batch's results."""
    position = RANK if group is None else group.ranks.index(RANK)
    mine = slice(sum(batches[:position]), sum(batches[: position + 1]))
    wide, shape = compute_dtype(dtype), (sum(batches), 4, channels)
    whole = {"x": round_values(centre + normal(*shape), dtype), "grad": round_values(normal(*shape, seed=1), dtype)}
    vectors = {
        name: round_values(start + 0.1 * normal(channels, seed=seed), wide)
        for seed, (name, start) in enumerate({"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}.items())
    }

    def local(array):
        share = array.reshape(shape)[mine]
        return share if last else share.transpose(0, 2, 1).copy()

    trainable = [name for name in ("x", "weight", "bias") if name not in frozen]
    inputs = {name: tensor(array, wide, name in trainable) for name, array in vectors.items()}
    inputs["x"] = tensor(local(whole["x"]), dtype, "x" in trainable)
    y = nd.sync_batch_norm(**inputs, training=True, data_format="NLC" if last else "NCL", group=group)
    if y.size:
        y.backward(tensor(local(whole["grad"]), dtype))
    else:
        y.astype("float32").sum().backward()

    x, grad = (array.reshape(-1, channels) for array in whole.values())
    expected = expected_results({**vectors, "x": x}, grad)
    for name, result in {"y": y, **({"x": inputs["x"].grad} if "x" in trainable else {})}.items():
        assert_close(result, *map(local, expected[name]), wide)
    for name in ("running_mean", "running_var"):
        assert_close(inputs[name], *expected[name])
    # The parameters' gradients are this rank's share: those of a gradient that is zero on the other ranks.
    own = np.zeros(shape)
    own[mine] = whole["grad"][mine]
    shares = expected_results({**vectors, "x": x}, own.reshape(-1, channels))
    for name in {"weight", "bias"}.intersection(trainable):
        assert_close(inputs[name].grad, *shares[name])
    assert all(inputs[name].grad is None for name in frozen)


def statistics_of(*layers):
    return [values(part).tolist() for layer in layers for part in (layer._mean, layer._variance)]
