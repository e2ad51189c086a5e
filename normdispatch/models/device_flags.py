"""The Paddle flags that a device needs before any model can run on it."""

from collections.abc import Iterator

import paddle

from normdispatch.dispatch.device import CPU, Device, locate
from normdispatch.dispatch.paddle_private import is_allocated
from normdispatch.dispatch.tensors import zeros

_STRIDE_FLAG = "FLAGS_use_stride_kernel"


def devices_of(layer: paddle.nn.Layer) -> list[Device]:
    """Where the layer's parameters are. Lazy ones are nowhere yet."""
    placed = (it for it in layer.parameters() if isinstance(it, paddle.Tensor) and is_allocated(it))
    return list(dict.fromkeys(map(locate, placed)))


def flag_advice(model: paddle.nn.Layer) -> Iterator[str]:
    for name, device in {device.name: device for device in devices_of(model)}.items():
        if name != CPU and not _can_use_a_transpose(device):
            yield (
                f"{name} cannot make a strided tensor contiguous, which most models need. Set {_STRIDE_FLAG}=0 in the "
                f"environment, or call paddle.set_flags({{'{_STRIDE_FLAG}': False}}) before running the model."
            )


def _can_use_a_transpose(device: Device) -> bool:
    """Paddle runs other missing kernels on the CPU, but not `contiguous`."""
    if not paddle.get_flags(_STRIDE_FLAG)[_STRIDE_FLAG]:
        return True
    with device.isolated():
        view = zeros([2, 2], "float32", device.place).transpose([1, 0])
        try:
            view.contiguous()
        except RuntimeError:
            return False
    return True
