import importlib

import pytest

import normdispatch as nd


@pytest.fixture
def enabled():
    """No test sees another's verdicts."""
    with nd.enable() as done:
        assert done.reason is None
        importlib.import_module("normdispatch.table._table").forget_health()
        nd.reset_stats()
        yield done


@pytest.fixture
def without_substitutes():
    """It is for tests of what serves the calls that the `cpu` backend does not take."""
    nd.configure(disable="cpu")
