"""Run a patched Llama on a simulated npu, and count the launches of the vendor's RMSNorm."""

import normdispatch as nd
from models.language_models import LAYERS
from models.llama_on_device import STEPS, assert_patched_matches_the_cpu, generate, patched_on, train
from support.vendors import launches

nd.configure(strict=True)
assert_patched_matches_the_cpu("npu:0")

# Every class of call is trusted by now, so no trial adds to the counts.
norms = (2 * LAYERS + 1) * STEPS
for run, backwards in ((generate, 0), (lambda it: train(it, False), norms), (lambda it: train(it, True), norms)):
    model, before = patched_on("npu:0"), launches("npu")
    run(model)
    ran = launches("npu") - before
    assert (ran["custom_norm"], ran["custom_norm_grad"]) == (norms, backwards), ran
    assert {key: count for key, count in nd.stats().calls.items() if key[0] == "rms_norm"} == {
        ("rms_norm", "vendor"): norms
    }
