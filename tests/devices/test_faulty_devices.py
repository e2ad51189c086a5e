"""Plug-in devices with planted faults. Results and gradients must stay right, and on the device."""

import signal

import pytest

from support.devices import BROKEN_MATMUL, run_on_device

PRELUDE = """
    import paddle, pytest
    import normdispatch as nd
    from support.attention import check_attention
    from support.batch_norm import STEPS
    from support.on_device import *
    from support.rms_norm import X, Y
    from support.tensors import assert_close, normal, tensor, values
"""

KERNELS = ("matmul", "bmm", "add", "multiply", "divide", "softmax")


def everywhere(when, fault):
    return ",".join(f"{kernel}:{when}={fault}" for kernel in KERNELS)


def run(source, faults, **options):
    """Every kernel is registered, sound unless `faults` says otherwise, so that one build serves all tests."""
    faults += "," + everywhere("never", "none")
    return run_on_device(PRELUDE + source, name="npu", faults=faults, opaque=True, **options)


def test_sound_kernels_of_a_device_are_used_and_not_accused():
    source = """
    nd.configure(verify="always", strict=True)
    check_every_op(card(1), ["float32"], every_case=True)
    check_every_op(card(1), ["bfloat16"])
    assert {backend for _, backend in nd.stats().calls} == {"composed"}
    """
    run(source, "")


@pytest.mark.parametrize("fault", ["unallocated", "zeros", "wrong", "raises"])
def test_every_op_moves_to_the_host_when_every_kernel_is_faulty(fault):
    source = """
    check_every_op(card(1), ["float32"])
    check_attention(dtype="float16", place=card(1))
    assert len({op for op, _ in nd.stats().calls}) == 10
    for op, _ in nd.stats().calls:
        assert "host" in backends(op) and "composed forward" in reasons(op), op
    assert backends("attention.matmul") == {"host"}
    """
    run(source, everywhere("always", fault))


def test_a_fault_that_needs_a_large_tensor_is_caught_at_that_size_alone():
    source = """
    check_every_op(card(0), ["float32"])
    for op in ("rms_norm", "mask_add", "masked_softmax", "attention.matmul", *STEPS):
        assert {"composed", "host"} <= backends(op), op
    assert nd.explain(nd.rms_norm, tensor(X)).backend == "composed"
    """
    run(source, everywhere("large", "zeros"))


@pytest.mark.parametrize(
    ("more_faults", "form"),
    [
        ("", "composed.bmm"),
        ("bmm:always=wrong", "composed.matrices"),
        ("bmm:always=unallocated,matmul:rank2=unallocated", "host"),
    ],
)
def test_attention_finds_the_first_form_of_the_product_that_works(more_faults, form):
    source = f"""
    scores = paddle.matmul(paddle.ones([1, 1, 2, 2]), paddle.ones([1, 1, 2, 2]))
    with pytest.raises(nd.UnallocatedTensorError, match="The op that produced it is at fault"):
        nd.mask_add(scores, causal=True)

    with pytest.warns(nd.DispatchWarning, match="composed forward kernel of attention.matmul .* unallocated"):
        check_attention(causal=True)
    assert backends("attention.matmul") == {{{form!r}}}
    assert backends("masked_softmax") == {{"composed"}}
    """
    run(source, f"{BROKEN_MATMUL},{more_faults}")


def test_batch_norm_under_create_graph_is_guarded_and_a_failed_write_changes_nothing():
    source = """
    def gradient(place):
        x = tensor(normal(5, 3), trainable=True, place=place)
        y = nd.batch_norm(x, tensor([0] * 3, place=place), tensor([1] * 3, place=place), training=True)
        return paddle.grad(y, x, tensor(normal(5, 3, seed=1), place=place), create_graph=True)[0]

    assert_close(gradient(card(0)), values(gradient(paddle.CPUPlace())))

    mean = tensor([0, 0])
    with pytest.raises(ValueError, match="must be contiguous on this device"):
        nd.batch_norm(tensor(normal(5, 2)), mean, tensor([1] * 4)[::2], training=True)
    assert mean.tolist() == [0, 0]
    """
    run(source, "multiply:always=wrong")


def test_a_plugin_kernel_that_returns_an_unallocated_tensor():
    """https://github.com/PaddlePaddle/PaddleNLP/issues/9388"""
    source = """
    def forward(x, weight, epsilon):
        return paddle.bmm(x[None], paddle.ones([1, 2, 2]))

    nd.register(nd.Kernel("rms_norm", backend="acme", devices=["npu"], dtypes=["float32"], forward=forward))
    y = nd.rms_norm(tensor(X), tensor([1, 1]))
    assert_close(y, Y)
    assert str(y.place) == "Place(npu:0)"
    assert reasons("rms_norm") == "acme forward returned an unallocated tensor for y"
    """
    run(source, "bmm:always=unallocated")


def test_a_crash_cannot_be_caught_but_can_be_disabled():
    source = "    check_attention()"
    faults = "softmax:always=crashes"
    assert run(source, faults, check=False).returncode == -signal.SIGSEGV
    run(source, faults, NORMDISPATCH_DISABLE="composed:masked_softmax")
