"""Find the devices on which stock layers are faster, and the Paddle flags that a model's devices need."""

from collections.abc import Iterator

import paddle

from normdispatch._paddle.devices import CPU, Device, device_at
from normdispatch._paddle.tensors import is_allocated, zeros
from normdispatch.errors import CURE_FOR_VIEWS, STRIDE_FLAG

# Paddle's kernels are fast and sound there. Its batch norm is one op with less host work than ours, and
# its attention stays in the model's dtype. Ours leaves flash attention for float32 steps under dropout or a scale.
FASTER_IN_STOCK = frozenset({"gpu", "xpu", "metax_gpu", "iluvatar_gpu"})

_PADDLE_ERRORS = (RuntimeError, OSError, ValueError)


def _devices_of(layer: paddle.nn.Layer) -> list[Device]:
    """Return the devices of the layer's parameters. A lazy parameter has no device yet."""
    placed = (it for it in layer.parameters() if isinstance(it, paddle.Tensor) and is_allocated(it))
    return list(dict.fromkeys(device_at(tensor.place) for tensor in placed))


def device_faster_in_stock(layer: paddle.nn.Layer) -> str | None:
    """A layer whose parameters name no device is taken to run on the default one."""
    names = [device.name for device in _devices_of(layer)] or [paddle.get_device().partition(":")[0]]
    return next((name for name in names if name in FASTER_IN_STOCK), None)


def flag_advice(model: paddle.nn.Layer) -> Iterator[str]:
    if not paddle.get_flags(STRIDE_FLAG)[STRIDE_FLAG]:
        return
    for name, device in {device.name: device for device in _devices_of(model)}.items():
        if name != CPU and (failure := _failure_with_strides(device)):
            yield f"{name} cannot {failure}. {CURE_FOR_VIEWS}"


def _failure_with_strides(device: Device) -> str | None:
    """Paddle runs other missing kernels on the CPU, but not those behind strided tensors."""
    with device.isolated(grad=True):
        square, column = (zeros(shape, "float32", device.place) for shape in ([2, 2], [2, 1]))
        try:
            square.transpose([1, 0]).contiguous()
        except _PADDLE_ERRORS:
            return "make a strided tensor contiguous, which most models need"
        square.stop_gradient = False
        try:
            paddle.grad(square[:, :1], square, column)
        except _PADDLE_ERRORS:
            return "differentiate a strided slice, which training needs"
    return None
