"""The guard keeps watching a kernel that has passed, catches small errors in small calls, and accuses no sound one."""

import functools
import logging
import tracemalloc

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

import normdispatch as nd
from normdispatch._paddle import passes
from normdispatch.dispatch.op import OPS
from support import kernels
from support.error_rates import trial_calls, was_accused
from support.tensors import normal, tensor

WRONG_VALUES = "acme .* returned wrong values"


@pytest.fixture
def checks(caplog):
    with caplog.at_level(logging.DEBUG, "normdispatch"):
        yield lambda: caplog.text.count("conclusive:")


def failing_when(is_wrong, function):
    def kernel(*arguments):
        result = function(*arguments)
        factor = 2.0 if is_wrong(*arguments) else 1.0
        return [it * factor for it in result] if isinstance(result, tuple | list) else result * factor

    return kernel


@pytest.mark.parametrize("sound_calls", [1, 10, 300])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_kernel_that_goes_wrong_later_is_caught_within_as_many_calls_as_it_has_had(register, phase, sound_calls):
    functions, has_begun = {"forward": OPS["rms_norm"].fallbacks.function, "backward": kernels.backward}, []
    register(**functions | {phase: failing_when(lambda *_: has_begun, functions[phase])})
    x, weight = tensor(normal(4, 8), trainable=True), tensor(normal(8), trainable=True)

    def call(times):
        for _ in range(times):
            nd.rms_norm(x, weight).square().sum().backward()

    call(sound_calls)
    has_begun.append(True)
    with pytest.warns(nd.DispatchWarning, match=WRONG_VALUES):
        call(sound_calls + 1)


@pytest.mark.parametrize("sites", [2, 4])
@pytest.mark.parametrize("site", [0, 1])
def test_checks_reach_each_of_a_models_layers(register, sites, site):
    register(failing_when(lambda x, *_: float(x.max()) > 100, OPS["rms_norm"].fallbacks.function))
    inputs = [tensor(normal(4, 8)) for _ in range(sites)]
    norm = functools.partial(nd.rms_norm, weight=tensor(normal(8)))
    list(map(norm, inputs))
    inputs[site] = inputs[site] * 1000
    with pytest.warns(nd.DispatchWarning, match=WRONG_VALUES):
        list(map(norm, inputs * 250))


def test_a_larger_call_that_shows_nothing_is_followed_by_another_check(register):
    register(failing_when(lambda x, *_: x.shape[0] > 40, OPS["rms_norm"].fallbacks.function))
    norm = functools.partial(nd.rms_norm, weight=tensor(normal(8)))
    for _ in range(100):
        norm(tensor(normal(33, 8)))
    norm(tensor(np.full((41, 8), np.nan)))
    with pytest.warns(nd.DispatchWarning, match=WRONG_VALUES):
        norm(tensor(normal(41, 8)))


def test_a_larger_call_of_a_trusted_class_is_checked_at_once(register):
    register(failing_when(lambda x, *_: x.shape[0] > 40, OPS["rms_norm"].fallbacks.function))
    for _ in range(100):
        nd.rms_norm(tensor(normal(33, 8)), tensor(normal(8)))
    with pytest.warns(nd.DispatchWarning, match=WRONG_VALUES):
        nd.rms_norm(tensor(normal(41, 8)), tensor(normal(8)))


def test_checks_grow_with_the_logarithm_of_the_calls(checks):
    x = tensor(normal(4, 8))
    for _ in range(4096):
        nd.rms_norm(x)
    assert 12 <= checks() <= 20


def test_a_cache_that_grows_at_each_token_is_not_checked_at_each(checks):
    query, cache = tensor(normal(1, 1, 2, 8)), tensor(normal(1, 2048, 2, 8))
    for length in range(1025, 2048):
        nd.attention(query, cache[:, :length], cache[:, :length])
    assert checks() < 1023 / 6


def test_the_setting_first_stops_at_the_first_pass(checks):
    nd.configure(verify="first")
    for rows in (33, 33, 33, 60):
        nd.rms_norm(tensor(normal(rows, 8)))
    assert checks() == 1


@pytest.mark.parametrize("factor", [1.0, 1.05, 0.95])
def test_an_error_of_five_percent_is_always_caught_and_a_sound_kernel_never(factor):
    """benchmarks/guard.py does the same with thousands of calls."""
    assert [it for it in trial_calls(60) if was_accused(it, factor) == (factor == 1)] == []


def peak_bytes(function):
    """NumPy reports its arrays to tracemalloc, and neither Paddle nor the CPU backend does."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_check_of_attention_does_not_grow_with_the_cache(checks):
    query, peaks = tensor(normal(1, 1, 2, 64), trainable=True), []
    for length in 1 << 15, 5 << 15:
        key, value = (tensor(normal(1, length, 2, 64, seed=it), trainable=True) for it in (1, 2))
        grad = tensor(normal(1, 1, 2, 64))
        peaks.append(peak_bytes(lambda: nd.attention(query, key, value).backward(grad)))  # noqa: B023
    assert checks() == 4
    assert peaks[1] < 1.5 * peaks[0]


def test_the_check_of_a_masked_cache_does_not_grow_with_it_on_the_composed_path(checks):
    query, peaks = tensor(normal(1, 1, 2, 64)), []
    for length in 1 << 15, 5 << 15:
        cache = tensor(np.concatenate([normal(1, length - 8, 2, 64), np.full((1, 8, 2, 64), np.nan)], 1))
        call = functools.partial(
            nd.attention, query, cache, cache, padding_mask=paddle.arange(length)[None] < length - 8
        )
        with nd.use_backends("composed"):
            peaks.append(peak_bytes(call))
    assert nd.stats().calls["attention.seen_keys", "composed"] == 2
    assert peaks[1] < 1.5 * peaks[0]


def test_the_gradient_of_a_large_shared_tensor_is_checked_on_a_sample(checks):
    x, weight = tensor(normal(8, 2048), trainable=True), tensor(normal(2048, 2048), trainable=True)
    result = nd.op("later_checks.projected", independent_rows="x")(lambda x, weight: x @ weight)(x, weight)
    assert peak_bytes(lambda: result.backward(tensor(normal(8, 2048, seed=1)))) < 3 * 8 * 2048 * 2048
    assert checks() == 2


def test_rows_that_are_not_declared_independent_are_checked_together(register):
    """Any few of these rows are under the limit, so they would agree with a kernel that does not clip."""
    clipped = nd.op("later_checks.clipped")(lambda x: x * (100 / x.norm()).clip(max=1))
    register(lambda x: x * 1.0, op="later_checks.clipped")
    with pytest.warns(nd.DispatchWarning, match=WRONG_VALUES):
        clipped(tensor(normal(1024, 512)))


@pytest.mark.parametrize("function", [lambda x: x + 1e-5 * paddle.randn(x.shape), lambda x: F.dropout(x)])
def test_an_op_that_draws_random_numbers_is_refused(function):
    with pytest.raises(TypeError, match="draws random numbers"):
        nd.op("later_checks.noisy")(function)(paddle.zeros([4, 8]))


def test_a_backward_that_creates_a_graph_frees_nothing_whatever_it_says_of_retaining(monkeypatch):
    """A later Paddle has `backward(create_graph=True)`, whose `retain_graph` may be False."""
    x = tensor(normal(3, 4), "float64", trainable=True)
    y = nd.rms_norm(x)
    y.register_hook(lambda grad: setattr(passes.running, "frees_graph", True))
    (first,) = paddle.grad(y.sin().sum(), x, create_graph=True)
    first.square().sum().backward()
    assert np.isfinite(x.grad.numpy()).all()
