"""Train in forked loader workers, then exit with live graphs."""

# The imports must come after the setup.
# ruff: noqa: E402
import atexit
import os
import threading

late = []
atexit.register(lambda: print("released", late.clear()))  # first, so it runs after Paddle has shut down

import numpy as np
import paddle

import normdispatch as nd
from normdispatch.testing.run import CaseRun, run_case
from support.workload import POOLED, cases

CASES = cases(*POOLED)


class Steps(paddle.io.Dataset):
    def __len__(self):
        return len(CASES)

    def __getitem__(self, index):
        nd.reset_stats()
        run_case(CASES[index])
        return np.array([os.getpid(), any(backend == "cpu" for _, backend in nd.stats().calls)])


nd.configure(num_threads=2, strict=True)
live = [CaseRun(case) for case in CASES]
for run in live:  # the workers inherit threads, pooled memory and graphs
    run.forward()
loader = paddle.io.DataLoader(Steps(), num_workers=2, use_shared_memory=False, timeout=120)
pids, on_cpu = np.concatenate([batch.numpy() for batch in loader]).T
assert len(set(pids) - {os.getpid()}) == 2
assert on_cpu.tolist() == [case.op != "attention.matmul" for case in CASES]

live[0].backward()
x = live[0].inputs["x"]
cycle = [paddle.grad(nd.rms_norm(x), x, create_graph=True), nd.rms_norm(x).numpy(), threading.local()]
cycle[-1].graph = nd.rms_norm(x)[1:]
cycle.append(cycle)
late.append(live.pop(1))
