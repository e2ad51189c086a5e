"""Compare a patched Llama on sycl:0 with one on the CPU."""

import normdispatch as nd
from models.llama_on_device import assert_patched_matches_the_cpu

assert_patched_matches_the_cpu("sycl:0")
stats = nd.stats()
for calls in (stats.calls, stats.backward_calls):
    assert {(op, backend) for op, backend in calls if op in ("rms_norm", "masked_softmax")} == {
        ("rms_norm", "sycl"),
        ("masked_softmax", "sycl"),
    }
assert not stats.fallbacks
