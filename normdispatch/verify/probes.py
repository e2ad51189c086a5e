"""Values that can show a kernel's fault where a call's own cannot, as a weight of ones or a mask of zeros cannot."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.random import default_rng  # NumPy would otherwise load it in a call, where a failure blames the kernel.
from paddle import Tensor

from normdispatch._paddle.devices import CPU, Device
from normdispatch._paddle.tensors import Tensors, copy_to, wrap_array
from normdispatch.dtypes import Array, narrow
from normdispatch.verify.guard import readers
from normdispatch.verify.sampling import Block, Reader, sample_positions
from normdispatch.verify.terms import TensorSpec
from normdispatch.verify.tolerances import tolerance

_ROWS_READ, _COLUMNS_READ = 8, 4096
# A short run of random values is repeated, since drawing them all would be slow. A prime length keeps rows distinct.
_PATTERN_LENGTH = 32749
# A probe replaces no larger tensor, so that its memory is bounded. Later checks see other values there.
MOST_REPLACED = 1 << 22


@dataclass(frozen=True)
class Probes:
    """It makes the probes for one signature of call."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    masks: Collection[str]  # These inputs take only 0 and 1.
    precisions: Collection[str | None]
    device: Device

    def arguments(self, tensors: Tensors, grads: Tensors, seed: int) -> tuple[Tensors, Tensors] | None:
        """All of the call's inputs and `grads`, with new values where needed. It is None if the call's own will do.

        `tensors` has the inputs that are at hand, which in backward are those that were saved. With a `seed` other
        than 0, all values are new.
        """
        spread, first = 8 * tolerance(*self.precisions).guard, next(iter(self.inputs))
        inputs = {name: tensors[name] for name in self.inputs if name in tensors}
        replaceable = {name: it for name, it in readers(inputs).items() if self._is_replaceable(name, it)}
        # The size of the data and of a gradient is arbitrary, but a parameter or a mask matters only beside 1.
        even = {
            name
            for name, reader in {**replaceable, **readers(grads)}.items()
            if reader.size <= MOST_REPLACED
            and (seed or _has_even_row(reader, spread, least_size=float(name != first and name not in grads)))
        }
        if not even or any(spec.size > MOST_REPLACED for name, spec in self.inputs.items() if name not in inputs):
            return None
        kept = {name: tensor.detach() for name, tensor in {**inputs, **grads}.items() if name not in even}
        # Where the data may be negative, a later probe centres it, since a mean that cancels would widen the tolerance.
        centred = first if seed and first in replaceable and _some_rows(replaceable[first]).min() < 0 else None
        return (
            {name: kept[name] if name in kept else self._input(name, seed, name == centred) for name in self.inputs},
            {name: kept[name] if name in kept else self._gradient(name, seed) for name in grads},
        )

    def has_neutral_integers(self, tensors: Tensors) -> bool:
        """Whether the call has integers, such as a position of 0, that hide a fault and that no probe can replace."""
        return any(
            not self._is_replaceable(name, it) and np.isin(_some_rows(it), (0, 1)).all()
            for name, it in readers(tensors).items()
        )

    def _is_replaceable(self, name: str, tensor: Reader) -> bool:
        """Integers may be indices, which must stay valid. Where some are 1 and none is more, 0 and 1 are safe."""
        if "int" not in tensor.dtype or name in self.masks:
            return True
        values = _some_rows(tensor)
        return bool(tensor.size > 1 and values.min() >= 0 and values.max() == 1)

    def _input(self, name: str, seed: int, is_centred: bool) -> Tensor:
        """Values from 0.1 to 0.9 differ from both neutral ones, and suit a variance, a logarithm or a probability."""
        random, spec = default_rng(zlib.crc32(name.encode(), seed)), self.inputs[name]
        if name in self.masks or "float" not in spec.dtype:
            return _repeated(np.arange(_PATTERN_LENGTH) % 3 != 1, spec, self.device)
        return _repeated(
            random.uniform(-0.9 if is_centred else 0.1, 0.9, min(spec.size, _PATTERN_LENGTH)), spec, self.device
        )

    def _gradient(self, name: str, seed: int) -> Tensor:
        random, spec = default_rng(zlib.crc32(name.encode(), seed)), self.outputs[name]
        return _repeated(random.standard_normal(min(spec.size, _PATTERN_LENGTH)), spec, self.device)


def _some_rows(tensor: Reader) -> Array:
    width = tensor.shape[-1] if tensor.shape else 1
    return Block(sample_positions(tensor.size // width, _ROWS_READ), range(min(width, _COLUMNS_READ)), width).of(tensor)


def _has_even_row(tensor: Reader, spread: float, least_size: float) -> bool:
    rows = _some_rows(tensor)
    with np.errstate(all="ignore"):
        return not (np.ptp(rows, axis=1) >= spread * np.maximum(np.abs(rows).max(1), least_size or 1e-300)).all()


def _repeated(pattern: Array, spec: TensorSpec, device: Device) -> Tensor:
    tensor = wrap_array(np.resize(narrow(pattern.astype(np.float64), spec.dtype), spec.shape))
    return tensor if device.name == CPU else copy_to(tensor, device.place)
