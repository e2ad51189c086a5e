"""Running a case through the launcher's plans alone, on any card and memory. It needs no Paddle.

`memory` has upload(array) and empty(nbytes), which give a buffer with an `address`, and download(buffer), which gives
its bytes once the launches are done. An empty buffer is filled with 0xff, which is a NaN in every float dtype.
"""

import math
from typing import NamedTuple

import numpy as np
import without_paddle  # noqa: F401
from edge_cases import EDGE_CASES

from normdispatch.dtypes import narrow, round_values, widen
from normdispatch.ops.case import MismatchError, incoming_gradients, measure_error
from normdispatch.testing.suites import CASES, case_name
from normdispatch_cuda import batch_norm, layer_norm, masks, rms_norm
from normdispatch_cuda.launch import DTYPES, item_bytes

__all__ = ["EDGE_CASES", "SHARED_CASES", "case_name", "run_case"]


class Tensor(NamedTuple):
    buffer: object
    offset: int
    shape: tuple
    dtype: str


class Run:
    """The tensors of one case, by name. A gradient's name is its tensor's with "d" in front."""

    def __init__(self, case, memory, card, stream):
        self.case, self.memory, self.card, self.stream = case, memory, card, stream
        self.tensors, self.known_bytes, self.workspaces = {}, {}, []
        self.arrays = case.arrays()
        for name, values in self.arrays.items():
            self.put(name, values, case.dtypes[name])
        with np.errstate(all="ignore"):
            self.expected = case.expected_forward(self.arrays)

    def put(self, name, values, dtype):
        flat, skipped = narrow(np.asarray(values), dtype).ravel(), int(self.case.unaligned)
        stored = np.concatenate([flat[:skipped], flat])
        self.tensors[name] = Tensor(self.memory.upload(stored), skipped * flat.itemsize, values.shape, dtype)
        self.known_bytes[name] = stored.tobytes()

    def new(self, name, shape, dtype):
        offset = self.case.unaligned * item_bytes(dtype)
        buffer = self.memory.empty(offset + math.prod(shape) * item_bytes(dtype))
        self.tensors[name] = Tensor(buffer, offset, shape, dtype)

    def new_gradients(self, *names):
        for name in set(names) & set(self.case.trainable):
            self.new(f"d{name}", *self.tensors[name][2:])

    def workspace(self, plan):
        if not plan.workspace_bytes:
            return 0
        self.workspaces.append(self.memory.empty(plan.workspace_bytes))
        return self.workspaces[-1].address

    def addresses(self, *names):
        return [0 if (it := self.tensors.get(name)) is None else it.buffer.address + it.offset for name in names]

    def read(self, name):
        """From here on the tensor must not change."""
        buffer, offset, shape, dtype = self.tensors[name]
        data = self.known_bytes.setdefault(name, bytes(self.memory.download(buffer)))
        if data[:offset] != b"\xff" * offset:
            raise MismatchError(f"the element before {name} was written")
        return widen(np.frombuffer(data, "uint16" if dtype == "bfloat16" else dtype, offset=offset)).reshape(shape)

    def new_outputs(self, *names):
        for name in set(names) & set(self.expected):
            self.new(name, self.expected[name].value.shape, self.expected[name].dtype)

    def judge_outputs(self, *names):
        """It also uploads their gradients."""
        expected = {name: self.expected[name] for name in names if name in self.expected}
        self.outputs, self.grads = {name: self.read(name) for name in expected}, incoming_gradients(expected)
        for name, it in expected.items():
            measure_error(name, self.outputs[name], it)
            self.put(f"d{name}", self.grads[name], it.dtype)

    def judge_gradients(self, **sources):
        with np.errstate(all="ignore"):
            expected = self.case.expected_backward(self.arrays, self.outputs, self.grads)
        for name in self.case.trainable:
            actual = round_values(self.read(sources.get(name, f"d{name}")), expected[name].dtype)
            measure_error(f"the gradient of {name}", actual, expected[name])

    def check_unchanged(self):
        for name, before in self.known_bytes.items():
            if bytes(self.memory.download(self.tensors[name].buffer)) != before:
                raise MismatchError(f"a kernel changed {name}, which is an input")


def _run_row_norm(run):
    case, trainable = run.case, set(run.case.trainable)
    options = {name: value for name, value in case.options.items() if name != "out_dtype"}
    norm = layer_norm.LayerNorm if case.kernel_op == "layer_norm" else rms_norm.RmsNorm
    call = norm(math.prod(case.shape[:-1]), case.width, y=run.expected["y"].dtype, **case.dtypes, **options)
    run.new_outputs("y", "total")
    rms_norm.plan_forward(run.card, call)(run.stream, *run.addresses("x", "residual", "weight", "bias", "y", "total"))
    run.judge_outputs("y", "total")
    if not trainable:
        return
    if trainable & {"x", "residual"}:
        run.new("dh", case.shape, call.total)
    run.new_gradients("weight", "bias")
    plan = rms_norm.BackwardPlan(run.card, call, "weight" in trainable, "bias" in trainable)
    names = "dy", "total" if call.residual else "x", "weight", "dtotal", "dh", "dweight", "dbias"
    plan.run(run.stream, *run.addresses(*names), run.workspace(plan))
    run.judge_gradients(x="dh", residual="dh")


def _run_masks(run):
    case = run.case
    mask = case.mask and masks.Mask((1,) * (len(case.shape) - len(case.mask.shape)) + case.mask.shape, case.mask.dtype)
    padding = case.padding_mask and masks.Mask(*case.padding_mask[:2])
    call = masks.Masked(case.op == "masked_softmax", case.shape, case.dtype, mask, padding, **case.options)
    run.new_outputs("y")
    masks.plan_forward(run.card, call)(run.stream, *run.addresses("scores", "mask", "padding_mask", None, "y", None))
    run.judge_outputs("y")
    if not case.trainable:
        return
    run.new_gradients("scores", "mask")
    plan = masks.BackwardPlan(run.card, call, "mask" in case.trainable)
    saved = (None, None, "y") if call.is_softmax else ("mask", "padding_mask", None)
    plan.run(run.stream, *run.addresses("dy", *saved, "dscores", "dmask"), run.workspace(plan))
    run.judge_gradients()


def _run_batch_norm(run):
    case, shape = run.case, run.arrays["x"].shape
    axis = len(shape) - 1 if case.channels_last else 1
    outer, channels, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    statistics = ("mean", "variance") if case.training else ("running_mean", "running_var")
    vectors = {
        key: case.dtypes.get(name, "float32") for key, name in zip(("mean", "variance"), statistics, strict=True)
    }
    call = batch_norm.BatchNorm(outer, channels, inner, case.dtype, case.epsilon, outer * inner, case.dtypes | vectors)
    sums = batch_norm.SumsPlan(run.card, call)
    for name in ("mean", "variance", "dweight", "dbias"):
        run.new(name, (channels,), "float32")
    if case.training:
        sums.run(run.stream, *run.addresses("x", None, None, None, *statistics), run.workspace(sums))
        for name, statistic in zip(("running_mean", "running_var"), statistics, strict=True):
            updated = run.arrays[name] * case.momentum + run.read(statistic) * (1 - case.momentum)
            measure_error(name, round_values(updated, case.dtypes[name]), run.expected[name])
    run.new_outputs("y")
    names = "x", None, *statistics, "weight", "bias", None, None, "y"
    batch_norm.plan_map(run.card, call, False)(run.stream, *run.addresses(*names))
    run.judge_outputs("y")
    if not case.trainable:
        return
    sums.run(run.stream, *run.addresses("x", "dy", *statistics, "dweight", "dbias"), run.workspace(sums))
    if "x" in case.trainable:
        run.new_gradients("x")
        names = "x", "dy", *statistics, "weight", None, *(("dweight", "dbias") if case.training else (None, None)), "dx"
        batch_norm.plan_map(run.card, call, True)(run.stream, *run.addresses(*names))
    run.judge_gradients()


_RUNNERS = {
    **dict.fromkeys(("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm"), _run_row_norm),
    "mask_add": _run_masks,
    "masked_softmax": _run_masks,
    "batch_norm": _run_batch_norm,
}

# The CUDA kernels do not declare the feature `gate`.
SHARED_CASES = [it for it in CASES.values() if it.op in _RUNNERS and it.dtype in DTYPES and "gate" not in it.dtypes]


def run_case(case, memory, card, stream=0):
    """Forward and backward. It raises MismatchError, or returns each tensor's bytes, to compare between runs."""
    run = Run(case, memory, card, stream)
    _RUNNERS[case.op](run)
    run.check_unchanged()
    return run.known_bytes
