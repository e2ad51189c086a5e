"""Call rms_norm with too little address space for its result, and again with enough."""

import resource
from pathlib import Path

import paddle

import normdispatch as nd

x = paddle.ones([16384, 1024])
nd.rms_norm(x[:2])
limits = resource.getrlimit(resource.RLIMIT_AS)
mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (32 << 20), limits[1]))
try:
    nd.rms_norm(x)
except MemoryError:
    print("MemoryError")
resource.setrlimit(resource.RLIMIT_AS, limits)
print(float(nd.rms_norm(x, epsilon=0.0)[-1, -1]))
