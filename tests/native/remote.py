"""Stand-ins for the native plans, which send each call to server.cpp."""

import ctypes
import functools
import math
import struct

import paddle

from normdispatch_cpu import _native

# In the order in which server.cpp numbers plans and methods, and reads fields.
PLANS = {
    "RmsNormPlan": ("forward backward", "rows width x y weight bias residual round_to epsilon weight_offset"),
    "MaskPlan": (
        "add_forward add_backward softmax_forward softmax_backward",
        "shape dtype causal mask added padding scale",
    ),
    "BatchNormPlan": (
        "moments normalise sums input_gradient training training_backward",
        "outer channels inner x mean variance weight bias dweight dbias",
    ),
}
THREADS = 4


class Address(int):
    size = 0


def numbers_of(name, value):
    if name == "shape":
        return [len(value), *value]
    if name in ("mask", "padding"):
        return [0] if value is None else [*numbers_of("shape", value[0]), *value[1:]]
    return [-1 if value is None else getattr(value, "value", value)]


def send_plans_to(server, monkeypatch):
    """Returns the list that each call's method is added to."""
    calls, data_ptr = [], paddle.Tensor.data_ptr

    def sized_address(tensor):
        address = Address(data_ptr(tensor))
        address.size = math.prod(tensor.shape) * tensor.element_size()
        return address

    def call(method, numbers, *arguments):
        buffers = [Address(0) if type(it) is int else it for it in arguments if isinstance(it, Address) or it == 0]
        numbers = [*numbers, *(it for it in arguments if not isinstance(it, Address) and it != 0)]
        server.stdin.write(struct.pack(f"{len(numbers) + 2}d", len(numbers), *numbers, len(buffers)))
        for buffer in buffers:
            server.stdin.write(struct.pack("2d", buffer.size, buffer % 64) + ctypes.string_at(int(buffer), buffer.size))
        server.stdin.flush()
        for buffer in buffers:
            answer = server.stdout.read(buffer.size)
            assert len(answer) == buffer.size, "the server has died"
            ctypes.memmove(int(buffer), answer, buffer.size)
        calls.append(method)

    class Plan:
        def __init__(self, kind, methods, order, /, **fields):
            numbers = [number for name in order.split() for number in numbers_of(name, fields[name])]
            for index, method in enumerate(methods.split()):
                setattr(self, method, functools.partial(call, method, [kind, index, *numbers, THREADS]))

    monkeypatch.setattr(paddle.Tensor, "data_ptr", sized_address)
    for kind, (name, description) in enumerate(PLANS.items()):
        monkeypatch.setattr(_native, name, functools.partial(Plan, kind, *description))
    return calls
