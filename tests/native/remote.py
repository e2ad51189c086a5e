"""Proxies for the native plans and functions, which send each call to server.cpp."""

import ctypes
import enum
import functools
import math
from types import SimpleNamespace

import paddle

from normdispatch_cpu import _native

THREADS = 4


class Address(int):
    size = 0


def elements_spanned(tensor):
    """A view with strides reaches further than its size."""
    if tensor.is_contiguous():
        return math.prod(tensor.shape)
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))


def words_of(value, buffers):
    """A tensor is added to `buffers`, and its word is its place there."""
    if isinstance(value, Address):
        buffers.append(value)
        return [f"@{len(buffers) - 1}"]
    if isinstance(value, (tuple, list)):
        return [str(len(value)), *(word for item in value for word in words_of(item, buffers))]
    if isinstance(value, enum.Enum):
        value = value.value
    return [str(int(value) if isinstance(value, bool) else value)]


def send_plans_to(server, monkeypatch):
    """Returns the names of all that the server offers. Each is removed from the set when it is called."""
    offered = server.stdout.readline().decode().split()
    assert offered, "the server has died"
    uncalled, data_ptr = set(offered), paddle.Tensor.data_ptr

    def sized_address(tensor):
        address = Address(data_ptr(tensor))
        address.size = elements_spanned(tensor) * tensor.element_size()
        return address

    def call(name, fields, *arguments):
        words, buffers = [name], []
        for field, value in fields.items():
            words += [f"{field}=", *words_of(THREADS if field == "max_threads" else value, buffers)]
        words += ["arguments=", *words_of(arguments, buffers)[1:]]
        layout = (f"{buffer.size} {buffer % 64}" for buffer in buffers)
        server.stdin.write(f"{' '.join(words)}\n{' '.join(layout)}\n".encode())
        for buffer in buffers:
            server.stdin.write(ctypes.string_at(int(buffer), buffer.size))
        server.stdin.flush()
        for buffer in buffers:
            answer = server.stdout.read(buffer.size)
            assert len(answer) == buffer.size, "the server has died"
            ctypes.memmove(int(buffer), answer, buffer.size)
        uncalled.discard(name)

    def plan(kind, /, **fields):
        names = (name for name in offered if name.startswith(f"{kind}."))
        return SimpleNamespace(**{name.partition(".")[2]: functools.partial(call, name, fields) for name in names})

    monkeypatch.setattr(paddle.Tensor, "data_ptr", sized_address)
    for kind, is_plan, _ in (name.partition(".") for name in offered):
        proxy = functools.partial(plan, kind) if is_plan else functools.partial(call, kind, {})
        monkeypatch.setattr(_native, kind, proxy)
    return uncalled
