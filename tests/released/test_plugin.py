import dataclasses
from collections import defaultdict
from pathlib import Path

import paddle
import pytest

import normdispatch as nd
from normdispatch.testing import check_backend
from released import plugin, plugin_0_2_0
from support.processes import run_python
from support.tensors import normal, tensor

KERNELS = [kernel for kernel in plugin.normdispatch_kernels() if isinstance(kernel, nd.Kernel)]
NOT_OF_A_CALL = {"prepare", "state", "strided"}


@pytest.fixture
def kernels():
    return KERNELS


@pytest.fixture
def features_offered(kernels):
    """Register the plugin's kernels, and record the features of the calls that each is offered."""
    offered = defaultdict(set)

    def recording(kernel):
        def supports(call):
            offered[kernel.backend, kernel.op] |= call.features
            return kernel.supports and kernel.supports(call)

        return dataclasses.replace(kernel, supports=supports)

    registered = [nd.register(recording(kernel)) for kernel in kernels]
    yield offered
    for kernel in registered:
        nd.unregister(kernel)


def trainable(*shape):
    return tensor(normal(*shape), trainable=True)


def served():
    stats = nd.stats()
    assert stats.fallbacks == ()
    return set(stats.calls), set(stats.backward_calls)


@pytest.mark.parametrize("kernels", [KERNELS, list(plugin_0_2_0.normdispatch_kernels())], ids=["0.1.0", "0.2.0"])
def test_every_kernel_passes_the_check_with_every_feature(kernels, features_offered):
    for backend in sorted({kernel.backend for kernel in kernels}):
        assert check_backend(backend) > 0
    assert features_offered == {(it.backend, it.op): it.features - NOT_OF_A_CALL for it in kernels}


def test_a_kernel_of_a_users_op_passes_the_check_with_every_feature(register):
    plugin_0_2_0.define_op()
    offered, outputs = set(), set()

    def supports(call):
        offered.update(call.features)
        outputs.update(call.outputs)

    register(**plugin_0_2_0.KERNEL_OF_THE_OP, supports=supports)
    assert check_backend("acme") > 0
    assert offered >= {"shift", "doubled"}
    assert outputs == {"result 0", "result 1"}


@pytest.mark.usefixtures("features_offered")
def test_every_kernel_runs_under_the_public_functions():
    def batch_norm():
        return nd.batch_norm(trainable(4, 3), paddle.zeros([3]), paddle.ones([3]), trainable(3), training=True)

    with nd.use_backends("old"):
        x = trainable(2, 3, 2, 4)
        results = nd.rms_norm(x, trainable(4)), nd.mask_add(x, causal=True), nd.attention(x, x, x), batch_norm()
        sum(nd.masked_mean(result, result > 0) for result in results).backward()
        nd.configure(disable=["old:batch_norm.training"])
        batch_norm().backward(trainable(4, 3))
    forward, backward = served()
    kernels = [kernel for kernel in KERNELS if kernel.backend == "old"]
    assert forward | backward == {(kernel.op, "old") for kernel in kernels}
    assert backward >= {(kernel.op, "old") for kernel in kernels if kernel.backward}


@pytest.mark.usefixtures("features_offered")
def test_a_prepared_kernel_goes_first_until_it_refuses():
    nd.rms_norm(trainable(2, 4), trainable(4)).backward(trainable(2, 4))
    assert served() == ({("rms_norm", "old_prepared")},) * 2
    width = plugin.WIDEST_ROW + 1
    explanation = nd.explain(nd.rms_norm, trainable(2, width), trainable(width))
    assert explanation.backend == "old"
    assert "the rows are too wide" in str(explanation)


@pytest.mark.usefixtures("features_offered")
def test_a_differentiable_kernel_keeps_its_own_graph():
    for _ in range(2):
        x = trainable(2, 4)
        nd.reset_stats()
        with nd.use_backends("old_differentiable"):
            nd.rms_norm(x, trainable(4)).backward(trainable(2, 4))
    assert served() == ({("rms_norm", "old_differentiable")},) * 2
    assert x.grad is not None


def test_the_hook_loads_and_an_unavailable_backend_gives_its_reason():
    child = run_python(Path(__file__).parent / "programs" / "explain_with_plugin.py")
    assert "old_prepared" in child.stdout
    assert "it has no driver" in child.stdout
