"""Free outputs that fill most of the room under a limit, and then ask Paddle for as much."""

import re
import resource
import time
from pathlib import Path

import paddle

import normdispatch as nd
import normdispatch_cpu as cpu

MIB = 1 << 20

x = paddle.ones([1024, 1024])
nd.rms_norm(x)
for limit, label in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
    cpu.empty_pool()
    before = resource.getrlimit(limit)
    taken = int(re.search(rf"{label}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(limit, (taken + 256 * MIB, before[1]))
    time.sleep(0.05)  # The pool measures its room every 20 ms at most.
    outputs = [nd.rms_norm(x) for _ in range(48)]
    del outputs
    paddle.empty([192 * MIB], "uint8")
    print(cpu.pool_usage().idle_bytes // MIB)
    resource.setrlimit(limit, before)
