"""What a GPU does and a plug-in device does not: late streams, graph capture and pinned memory."""

import types
from pathlib import Path

import pytest
from paddle.base import core

from normdispatch._paddle.devices import stream_reader
from support.devices import run_on_device


def test_streams_captures_and_pinned_batches():
    run_on_device(Path(__file__).with_name("programs") / "like_a_gpu.py", name="acme")


def test_an_xpu_stream_is_read_where_paddle_gives_it_out(monkeypatch):
    monkeypatch.setattr(core, "_xpu_get_current_stream", lambda i: types.SimpleNamespace(xpu_stream=70 + i), False)
    assert stream_reader("xpu", 1)() == 71
    monkeypatch.delattr(core, "_xpu_get_current_stream")
    with pytest.raises(ValueError, match="no stream for xpu"):
        stream_reader("xpu", 1)
