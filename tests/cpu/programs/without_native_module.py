"""Call rms_norm where the native module cannot be imported, and print the explanation."""

# The imports must come after the setup.
# ruff: noqa: E402
import sys

sys.modules["normdispatch_cpu._native"] = None
import paddle

import normdispatch as nd
import normdispatch_cpu as cpu

x = paddle.ones([2, 4])
assert (nd.rms_norm(x, epsilon=0.0).numpy() == 1).all()
assert cpu.instruction_sets() == ()
assert nd.explain(nd.rms_norm, x).backend == "composed"
print(nd.explain(nd.rms_norm, x))
