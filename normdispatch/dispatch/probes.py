"""Values that can show a kernel's fault where a call's own cannot, as a weight of ones or a mask of zeros cannot."""

from __future__ import annotations

import zlib

import numpy as np
from numpy.random import default_rng  # NumPy would otherwise load it in a call, where a failure blames the kernel.
from paddle import Tensor

from normdispatch._paddle.devices import CPU, Device
from normdispatch._paddle.tensors import Tensors, copy_to, wrap_array
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.guard import readers
from normdispatch.dispatch.op import Op
from normdispatch.dispatch.sampling import Block, Reader, sample_positions
from normdispatch.dispatch.tolerances import tolerance
from normdispatch.dtypes import Array, narrow

_ROWS_READ, _COLUMNS_READ = 8, 4096
# A short run of random values is repeated, since drawing them all would be slow. A prime length keeps rows distinct.
_PATTERN_LENGTH = 32749


def probe_arguments(
    op: Op, call: Call, device: Device, tensors: Tensors, grads: Tensors, replaces_all: bool
) -> tuple[Tensors, Tensors] | None:
    """All of the call's inputs and `grads`, with new values where needed. It is None if the call's own will do.

    `tensors` has the inputs that are at hand, which in backward are those that were saved.
    """
    spread = 8 * tolerance(*op.precisions_of(call), call.dtype).guard
    first = next(iter(call.inputs))
    inputs = {name: tensors[name] for name in call.inputs if name in tensors}
    replaceable = {name: it for name, it in readers(inputs).items() if _is_replaceable(op, name, it)}
    # The size of the data and of a gradient is arbitrary, but a parameter or a mask matters only beside 1.
    even = {
        name
        for name, reader in {**replaceable, **readers(grads)}.items()
        if replaces_all or _has_even_row(reader, spread, least_size=float(name != first and name not in grads))
    }
    if not even:
        return None
    kept = {name: tensor.detach() for name, tensor in {**inputs, **grads}.items() if name not in even}
    return (
        {name: kept[name] if name in kept else _input(op, name, spec, device) for name, spec in call.inputs.items()},
        {name: kept[name] if name in kept else _gradient(name, call.outputs[name], device) for name in grads},
    )


def has_neutral_integers(op: Op, tensors: Tensors) -> bool:
    """Whether the call has integers, such as a position of 0, that hide a fault and that no probe can replace."""
    return any(
        not _is_replaceable(op, name, it) and np.isin(_some_rows(it), (0, 1)).all()
        for name, it in readers(tensors).items()
    )


def _is_replaceable(op: Op, name: str, tensor: Reader) -> bool:
    """Integers may be indices, which must stay valid. Where some are 1 and none is more, 0 and 1 are safe."""
    if "int" not in tensor.dtype or name in op.masks:
        return True
    values = _some_rows(tensor)
    return bool(tensor.size > 1 and values.min() >= 0 and values.max() == 1)


def _some_rows(tensor: Reader) -> Array:
    width = tensor.shape[-1] if tensor.shape else 1
    return Block(sample_positions(tensor.size // width, _ROWS_READ), range(min(width, _COLUMNS_READ)), width).of(tensor)


def _has_even_row(tensor: Reader, spread: float, least_size: float) -> bool:
    rows = _some_rows(tensor)
    with np.errstate(all="ignore"):
        return not (np.ptp(rows, axis=1) >= spread * np.maximum(np.abs(rows).max(1), least_size or 1e-300)).all()


def _input(op: Op, name: str, spec: TensorSpec, device: Device) -> Tensor:
    """Values from 0.1 to 0.9 differ from both neutral ones, and suit a variance, a logarithm or a probability."""
    random = default_rng(zlib.crc32(name.encode()))
    if name in op.masks or "float" not in spec.dtype:
        return _repeated(np.arange(_PATTERN_LENGTH) % 3 != 1, spec, device)
    return _repeated(random.uniform(0.1, 0.9, min(spec.size, _PATTERN_LENGTH)), spec, device)


def _gradient(name: str, spec: TensorSpec, device: Device) -> Tensor:
    random = default_rng(zlib.crc32(name.encode()))
    return _repeated(random.standard_normal(min(spec.size, _PATTERN_LENGTH)), spec, device)


def _repeated(pattern: Array, spec: TensorSpec, device: Device) -> Tensor:
    tensor = wrap_array(np.resize(narrow(pattern.astype(np.float64), spec.dtype), spec.shape))
    return tensor if device.name == CPU else copy_to(tensor, device.place)
