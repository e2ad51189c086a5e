"""Make a call and print why the backend is off. The argument says what is missing: build, driver or bindings."""

import sys
from pathlib import Path

import paddle

import normdispatch as nd
from normdispatch.testing.survey import survey

missing = sys.argv[1]
if missing != "build":
    paddle.is_compiled_with_cuda, paddle.version.cuda = lambda: True, lambda: "11.8"
if missing == "bindings":
    sys.modules["cuda.bindings"] = None

x = paddle.to_tensor([[3.0, 4.0]])
assert paddle.allclose(nd.rms_norm(x), paddle.to_tensor([[0.848528, 1.131371]]))
(backend,) = (backend for backend in survey().backends if backend.name == "cuda")
assert not backend.offers
print(*backend.problems)
print(nd.explain(nd.rms_norm, x))

if missing == "build":
    assert not [name for name in sys.modules if name.startswith("cuda.")]
    libraries = Path("/proc/self/maps").read_text()
    assert "libcuda.so" not in libraries
    assert "libnvrtc" not in libraries
