import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import normdispatch as nd
from normdispatch.dispatch import settings
from normdispatch.dispatch.cache import plan_cache
from normdispatch.verify.health import MOST_ENTRIES
from support import kernels
from support.rms_norm import DX, X, Y
from support.tensors import assert_close, tensor


@pytest.fixture
def environment(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"NORMDISPATCH_{name}", value)
        monkeypatch.setattr(settings, "_current", None)
        plan_cache.invalidate()

    return set_variables


def chosen():
    return nd.explain(nd.rms_norm, tensor(X)).backend


def test_variables_may_vary_in_case_and_spacing(environment):
    environment(
        BACKENDS=" Composed , CPU,", DISABLE="cpu : RMS_norm", STRICT=" Yes", VERIFY="ALWAYS ", NUM_THREADS=" 3"
    )
    assert nd.settings() == nd.Settings(("composed", "cpu"), ("cpu:rms_norm",), True, "always", 3)
    assert chosen() == "composed"


def test_empty_variables_mean_the_defaults(environment):
    environment(BACKENDS="", DISABLE=" ", STRICT="", VERIFY="", NUM_THREADS="")
    assert nd.settings() == nd.Settings()


MISSPELT = [
    ("backends", "cpuu", "cpu, .*composed, host"),
    ("disable", "cpuu", "cpu, .*composed, host"),
    ("disable", "cpu:rmsnorm", "rms_norm"),
    ("strict", "maybe", "true"),
    ("verify", "sometimes", "first, always, off"),
    ("num_threads", "0", "from 1"),
    ("num_threads", "1.5", "whole number"),
]


@pytest.mark.parametrize(("name", "value", "valid"), MISSPELT)
def test_a_misspelt_variable_lists_the_valid_values(environment, name, value, valid):
    environment(**{name.upper(): value})
    with pytest.raises(ValueError, match=f"NORMDISPATCH_{name.upper()}.*{valid}"):
        nd.rms_norm(tensor(X))


@pytest.mark.parametrize(("name", "value", "valid"), MISSPELT)
def test_a_misspelt_setting_changes_nothing(name, value, valid):
    before = nd.settings()
    with pytest.raises(ValueError, match=f"{name}.*{valid}"):
        nd.configure(**{"strict": True, "verify": "off", name: value})
    assert nd.settings() == before


def test_an_unknown_setting_is_named():
    with pytest.raises(TypeError, match=r"'threads'.*num_threads"):
        nd.configure(threads=2)


def test_the_environment_may_name_a_backend_that_is_registered_later(environment, register):
    environment(BACKENDS="acme")
    register(kernels.forward)
    nd.rms_norm(tensor(X), tensor([1, 1]))
    assert nd.stats().calls == {("rms_norm", "acme"): 1}


@pytest.mark.parametrize("entry", ["cpu", "cpu:rms_norm"])
def test_disabling_takes_effect_at_once_and_can_be_undone(entry):
    nd.rms_norm(tensor(X))
    assert nd.configure(disable=[entry]).disable == ()
    nd.rms_norm(tensor(X))
    nd.configure(disable=None)
    nd.rms_norm(tensor(X))
    assert nd.stats().calls == {("rms_norm", "cpu"): 2, ("rms_norm", "composed"): 1}


def test_scopes_nest_set_the_order_and_end_on_an_error():
    with nd.use_backends("composed", "cpu"):
        assert chosen() == "composed"
        with pytest.raises(ZeroDivisionError), nd.use_backends("host"):
            _ = (chosen() == "host") / 0
        assert chosen() == "composed"
    assert chosen() == "cpu"


@pytest.mark.parametrize(("names", "error"), [((), ValueError), (("cpuu",), ValueError), ((3,), TypeError)])
def test_a_bad_scope_is_refused(names, error):
    with pytest.raises(error, match="use_backends"), nd.use_backends(*names):
        pass


def test_a_scope_stays_in_its_thread():
    with nd.use_backends("composed"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(chosen).result() == "cpu"
        assert chosen() == "composed"


def test_a_scope_governs_its_calls_backward_wherever_that_runs():
    with nd.use_backends("composed"):
        y = nd.rms_norm(tensor(X, trainable=True))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(y.backward).result()
    assert nd.stats().backward_calls == {("rms_norm", "composed"): 1}


def test_threads_get_right_results_and_exact_counts_while_kernels_come_and_go():
    threads, calls = 4, 150
    start = threading.Barrier(threads + 1)

    def work(index):
        start.wait()
        with nd.use_backends("composed" if index % 2 else "cpu"):
            for call in range(calls):
                rows = 1 + call % 7
                x = tensor(X * rows, trainable=call % 3 == 0)
                y = nd.rms_norm(x)
                assert_close(y, Y.repeat(rows, 0))
                if call % 3 == 0:
                    y.backward()
                    assert_close(x.grad, DX.repeat(rows, 0), scale=np.ones((rows, 2)))

    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(work, index) for index in range(threads)]
        start.wait()
        kernel = nd.Kernel("rms_norm", backend="acme", devices="cpu", dtypes="float32", forward=kernels.forward)
        for _ in range(200):
            nd.unregister(nd.register(kernel))
        for future in futures:
            future.result()
    assert nd.stats().calls == {("rms_norm", "cpu"): 2 * calls, ("rms_norm", "composed"): 2 * calls}


def test_the_plan_cache_is_bounded():
    x = tensor(X * (MOST_ENTRIES + 50))
    for rows in range(1, len(x)):
        nd.rms_norm(x[:rows])
    assert 0 < len(plan_cache.plans) <= MOST_ENTRIES
