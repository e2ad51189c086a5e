import warnings

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch._paddle import devices
from support import kernels
from support.kernels import FAULTS, STRUCTURAL_FAULTS
from support.rms_norm import DX, X, Y
from support.tensors import assert_close, tensor

ROWS = 50


def inputs(rows=ROWS, trainable=False):
    return tensor(X * rows, trainable=trainable), tensor([1, 1], trainable=trainable)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_forward_moves_the_call_on_and_is_quarantined(register, fault):
    spoil, words = FAULTS[fault]
    runs = []
    register(lambda *arguments: runs.append(1) or spoil(kernels.forward(*arguments)))
    with pytest.warns(nd.DispatchWarning, match=words) as caught:
        results = [nd.rms_norm(*inputs()) for _ in range(3)]
    for result in results:
        assert_close(result, Y.repeat(ROWS, 0))
    assert len(runs) == len(caught) == 1
    assert caught[0].filename == __file__
    assert nd.stats().calls == {("rms_norm", "cpu"): 3}
    (fallback,) = nd.stats().fallbacks
    assert (fallback.backend, fallback.phase, fallback.count) == ("acme", "forward", 1)
    assert words in fallback.reason
    assert words in dict(nd.explain(nd.rms_norm, *inputs()).candidates)["acme"]


@pytest.mark.parametrize("fault", STRUCTURAL_FAULTS)
def test_a_trusted_kernel_is_still_checked_on_every_call(register, fault):
    spoil, words = STRUCTURAL_FAULTS[fault]
    spoilers = [lambda good: good]
    register(lambda *arguments: spoilers[-1](kernels.forward(*arguments)))
    for _ in range(3):
        nd.rms_norm(*inputs())
    spoilers.append(spoil)
    with pytest.warns(nd.DispatchWarning, match=words):
        assert_close(nd.rms_norm(*inputs()), Y.repeat(ROWS, 0))
    assert nd.stats().calls == {("rms_norm", "acme"): 3, ("rms_norm", "cpu"): 1}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("slot", [0, 1], ids=["dx", "dweight"])
def test_a_faulty_backward_moves_on_and_leaves_the_forward_in_use(register, fault, slot):
    spoil, words = FAULTS[fault]

    def backward(*arguments):
        return [spoil(grad) if i == slot else grad for i, grad in enumerate(kernels.backward(*arguments))]

    register(kernels.forward, backward=backward)
    x, weight = inputs(trainable=True)
    with pytest.warns(nd.DispatchWarning, match=words):
        nd.rms_norm(x, weight).sum().backward()
    nd.rms_norm(x, weight).sum().backward()
    assert_close(x.grad, 2 * DX.repeat(ROWS, 0), scale=np.ones((ROWS, 2)))
    assert_close(weight.grad, 2 * ROWS * Y[0])
    assert nd.stats().calls == {("rms_norm", "acme"): 2}
    assert nd.stats().backward_calls == {("rms_norm", "cpu"): 2}


def input_gradient(y, x):
    return paddle.grad(y, x)[0]


@pytest.mark.parametrize("fault", STRUCTURAL_FAULTS)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_kernel_that_is_trusted_in_training_is_still_checked_on_every_call(register, fault, phase):
    spoil, words = STRUCTURAL_FAULTS[fault]
    spoilers = dict.fromkeys(["forward", "backward"], lambda good: good)

    def backward(*arguments):
        dx, dweight = kernels.backward(*arguments)
        return spoilers["backward"](dx), dweight

    register(lambda *arguments: spoilers["forward"](kernels.forward(*arguments)), backward=backward)
    x, weight = inputs(trainable=True)
    for _ in range(3):
        input_gradient(nd.rms_norm(x, weight), x)
    spoilers[phase] = spoil
    with pytest.warns(nd.DispatchWarning, match=words):
        assert_close(input_gradient(nd.rms_norm(x, weight), x), DX.repeat(ROWS, 0))
    served = nd.stats().calls if phase == "forward" else nd.stats().backward_calls
    assert served == {("rms_norm", "acme"): 3, ("rms_norm", "cpu"): 1}


def test_a_quarantine_also_holds_for_graphs_that_were_built_before_it(register):
    runs = []

    def backward(*arguments):
        runs.append(1)
        if is_worn_out:
            raise RuntimeError("worn out")
        return kernels.backward(*arguments)

    register(kernels.forward, backward=backward)
    x, weight = inputs(trainable=True)
    results = [nd.rms_norm(x, weight) for _ in range(5)]
    is_worn_out = False
    grads = [input_gradient(y, x) for y in results[:2]]
    is_worn_out, runs = True, []
    with pytest.warns(nd.DispatchWarning, match="worn out"):
        grads += [input_gradient(y, x) for y in results[2:]]
    for grad in grads:
        assert_close(grad, DX.repeat(ROWS, 0))
    assert len(runs) == 1


def test_a_trusted_backward_is_never_handed_a_strided_input(register):
    def backward(grad, x, *rest):
        assert x.is_contiguous()
        return kernels.backward(grad, x, *rest)

    register(kernels.forward, backward=backward)
    plain, weight = inputs(trainable=True)
    strided = tensor(np.transpose(X * ROWS), trainable=True).t()
    for x in (plain, plain, strided, strided, strided, plain):
        assert_close(input_gradient(nd.rms_norm(x, weight), x), DX.repeat(ROWS, 0))
    assert nd.stats().backward_calls == {("rms_norm", "acme"): 6}


def train_twice_and_break(monkeypatch, phase):
    """A third step, in whose `phase` the kernel raises, as does the host."""
    x, weight = inputs(trainable=True)
    for _ in range(2):
        input_gradient(nd.rms_norm(x, weight), x)
    y = nd.rms_norm(x, weight)
    monkeypatch.setattr(paddle, "rsqrt", lambda tensor: 1 / 0)
    return lambda: nd.rms_norm(x, weight) if phase == "forward" else input_gradient(y, x)


def test_a_trusted_kernels_error_is_the_cause_when_nothing_is_left(register, monkeypatch):
    register(kernels.forward, backward=kernels.backward)
    with nd.use_backends("acme"):
        step = train_twice_and_break(monkeypatch, "forward")
        with pytest.warns(nd.DispatchWarning), pytest.raises(nd.NoKernelError) as raised:
            step()
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_trusted_kernel_is_not_quarantined_for_a_call_that_the_host_fails_on(register, monkeypatch, phase):
    register(kernels.forward, backward=kernels.backward)
    with nd.use_backends("acme", "host"):
        step = train_twice_and_break(monkeypatch, phase)
        with pytest.warns(nd.DispatchWarning), pytest.raises((OSError, nd.KernelError), match=f"host {phase}"):
            step()
        explanation = nd.explain(nd.rms_norm, *inputs(trainable=True))
    assert (explanation.backend, explanation.backward_backend) == ("acme", "acme")


def test_a_weight_gradient_of_zeros_is_caught_over_many_half_precision_rows(register):
    def backward(grad, x, weight, epsilon):
        with nd.use_backends("cpu"):
            return None, paddle.zeros_like(weight)

    def forward(x, weight, epsilon):
        with nd.use_backends("cpu"):
            return nd.rms_norm(x, weight, epsilon)

    register(forward, backward=backward, dtypes=["bfloat16"])
    x = tensor(np.random.default_rng(0).standard_normal((100_000, 8)), "bfloat16")
    y = nd.rms_norm(x, tensor(np.ones(8), "bfloat16", trainable=True))
    with pytest.warns(nd.DispatchWarning, match="zeros for the gradient of weight"):
        y.backward()


def test_quarantine_holds_only_for_the_class_that_failed(register):
    register(lambda x, weight, epsilon: kernels.forward(x, weight, epsilon) * float(x.size < 4096))
    nd.rms_norm(*inputs(10))
    with pytest.warns(nd.DispatchWarning, match="zeros") as caught:
        results = {rows: nd.rms_norm(*inputs(rows)) for rows in (2047, 2048, 3000, 9000)}
    for rows, result in results.items():
        assert_close(result, Y.repeat(rows, 0))
    assert len(caught) == 1
    assert nd.explain(nd.rms_norm, *inputs(10)).backend == "acme"
    assert nd.explain(nd.rms_norm, *inputs(3001)).backend == "cpu"


def test_a_kernel_that_writes_into_its_input_is_an_error_and_not_a_wrong_fallback(register):
    register(lambda x, weight, epsilon: x.set_value(kernels.forward(x, weight, epsilon)) or x)
    with pytest.raises(nd.KernelError, match="changed x, which is an input"):
        nd.rms_norm(*inputs())
    assert_close(nd.rms_norm(*inputs(ROWS)), Y.repeat(ROWS, 0))


def test_a_backward_that_writes_into_its_gradient_is_an_error(register):
    register(kernels.forward, backward=lambda grad, *rest: kernels.backward(grad.scale_(2), *rest))
    with pytest.raises(OSError, match="changed the gradient of y"):
        nd.rms_norm(*inputs(trainable=True)).backward()


def test_a_kernel_that_returns_its_input_is_refused_even_where_the_values_fit(register):
    register(lambda x, weight, epsilon: x)
    with pytest.warns(nd.DispatchWarning, match="returned the memory of x for y"):
        nd.rms_norm(tensor([[1, 1]]), tensor([1, 1]))


def test_a_call_that_even_the_host_fails_on_quarantines_nobody(register, monkeypatch):
    register(lambda *arguments: 1 / 0)
    with nd.use_backends("acme", "host"):
        with monkeypatch.context() as broken, pytest.warns(nd.DispatchWarning), pytest.raises(nd.KernelError):
            broken.setattr(paddle, "rsqrt", None) or nd.rms_norm(*inputs())
        assert nd.explain(nd.rms_norm, *inputs()).backend == "acme"


@pytest.mark.parametrize(("mode", "caught_on_call"), [("first", None), ("always", 1), ("off", None)])
def test_verify_modes_on_a_kernel_that_goes_wrong_later(register, mode, caught_on_call):
    factors = [1.0]
    register(lambda *arguments: kernels.forward(*arguments) * factors[-1])
    nd.configure(verify=mode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nd.rms_norm(*inputs(1))
        factors.append(2.0)
        assert_close(nd.rms_norm(*inputs(1)), Y if caught_on_call else 2 * Y)
    assert len(caught) == bool(caught_on_call)


def test_verify_off_skips_the_first_check_too(register):
    register(lambda *arguments: kernels.forward(*arguments) * 2)
    nd.configure(verify="off")
    assert_close(nd.rms_norm(*inputs(1)), 2 * Y)


def test_no_value_is_read_during_graph_capture_and_the_check_comes_after(register, monkeypatch):
    factor = 1
    register(lambda *arguments: kernels.forward(*arguments) * factor)
    nd.rms_norm(*inputs(1))
    factor = 2
    with monkeypatch.context() as capture:
        capture.setattr(devices, "is_capturing_graph", lambda: True)
        for _ in range(3):
            assert_close(nd.rms_norm(*inputs(1)), 2 * Y)
    with pytest.warns(nd.DispatchWarning, match="wrong values"):
        assert_close(nd.rms_norm(*inputs(1)), Y)


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("CUDA error: out of memory"), KeyboardInterrupt()], ids=repr
)
def test_out_of_memory_and_interrupts_reach_the_caller_and_quarantine_nothing(register, error):
    errors = [error]

    def forward(*arguments):
        if errors:
            raise errors.pop()
        return kernels.forward(*arguments)

    register(forward)
    with pytest.raises(type(error)):
        nd.rms_norm(*inputs())
    assert paddle.is_grad_enabled()
    nd.rms_norm(*inputs())
    assert nd.stats().calls == {("rms_norm", "acme"): 1}
    assert not nd.stats().fallbacks


def test_strict_mode_raises_every_time(register):
    register(lambda *arguments: 1 / 0)
    nd.configure(strict=True)
    for _ in range(2):
        with pytest.raises(nd.KernelError, match=r"acme forward kernel .* ZeroDivisionError") as raised:
            nd.rms_norm(*inputs())
        assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_with_nothing_to_fall_back_to_the_error_gives_every_reason(register):
    register(lambda x, weight, epsilon: paddle.zeros_like(x))
    with nd.use_backends("acme"), pytest.warns(nd.DispatchWarning), pytest.raises(nd.NoKernelError) as raised:
        nd.rms_norm(*inputs())
    assert "acme: quarantined for calls like this one: returned zeros" in str(raised.value)
    assert "cpu: left out by use_backends" in str(raised.value)


def test_a_strided_result_is_accepted(register):
    register(lambda *arguments: kernels.forward(*arguments).T.clone().T)
    for _ in range(3):
        assert_close(nd.rms_norm(*inputs()), Y.repeat(ROWS, 0))
    assert nd.stats().calls == {("rms_norm", "acme"): 3}


def test_text_from_a_kernel_stays_text(register):
    def forward(*arguments):
        raise RuntimeError("\x1b[2Jtwo\nlines" + "!" * 10_000)

    register(forward)
    with pytest.warns(nd.DispatchWarning) as caught:
        nd.rms_norm(*inputs())
    for text in (str(caught[0].message), str(nd.stats()), str(nd.explain(nd.rms_norm, *inputs()))):
        assert r"\x1b[2Jtwo lines" in text
        assert len(text) < 1000
