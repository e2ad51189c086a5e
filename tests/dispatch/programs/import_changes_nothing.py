"""Check that importing normdispatch loads no plugin and patches nothing in Paddle."""

import sys

import paddle

watched = [paddle.Tensor, paddle.nn.Layer, paddle.nn.functional, paddle.incubate.nn.functional, paddle.base.core.eager]
before = [dict(vars(owner)) for owner in watched]
import normdispatch  # noqa: E402, F401

assert [dict(vars(owner)) for owner in watched] == before
assert "normdispatch_cpu" not in sys.modules
