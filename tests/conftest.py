import gc
import os

import pytest

import normdispatch as nd
from normdispatch.dispatch.op import OPS
from normdispatch.verify.health import forget_health
from normdispatch.verify.notices import forget_warnings
from support.attention import PATHS, on_path

pytest_plugins = ["support.own_process"]

# Without cached bytecode, each child process would spend three seconds compiling Paddle.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """No test reads or writes the user's verdicts on predictors."""
    os.environ["NORMDISPATCH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def pytest_collection_finish():
    """Each full collection of garbage would otherwise walk through all of Paddle's modules and all the tests."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_dispatcher():
    """No test sees another's quarantines, counts, warnings, settings or ops."""
    previous, ops = nd.settings(), dict(OPS)
    forget_health()
    forget_warnings()
    nd.reset_stats()
    yield
    for name in OPS.keys() - ops.keys():
        del OPS[name]
    nd.configure(previous)


@pytest.fixture(params=["cpu", "composed"])
def backend(request):
    """Runs the test once on each backend, with no other to fall back to."""
    with nd.use_backends(request.param):
        yield request.param


@pytest.fixture(params=PATHS)
def attention_path(request):
    with on_path(request.param):
        yield request.param


@pytest.fixture
def register():
    """Registers a float32 CPU kernel named acme, unless told otherwise, for the length of the test."""
    kernels = []

    def register_kernel(forward, op="rms_norm", **fields):
        fields = {"backend": "acme", "devices": ["cpu"], "dtypes": ["float32"], **fields}
        kernels.append(nd.register(nd.Kernel(op, forward=forward, **fields)))
        return kernels[-1]

    yield register_kernel
    for kernel in kernels:
        nd.unregister(kernel)
