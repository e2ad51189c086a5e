import pytest

import normdispatch as nd
from normdispatch.ops.batch_norm.cases import CASES
from support.batch_norm import check_case


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("backend", ["composed", "host"])
def test_case(backend, case):
    with nd.use_backends(backend):
        check_case(case)
    assert {served for _, served in nd.stats().calls} == {backend}
    assert set(nd.stats().calls.values()) == {1}
