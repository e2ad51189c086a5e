import pytest

import normdispatch as nd
from normdispatch.ops.masked_mean.cases import CASES as MEAN_CASES
from normdispatch.ops.masks.cases import CASES
from support.masks import check_case, check_mean_case


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("backend", ["composed", "host"])
def test_case(backend, case):
    with nd.use_backends(backend):
        check_case(case)
    assert nd.stats().calls == {(case.op, backend): 1}
    assert nd.stats().backward_calls == (nd.stats().calls if case.trainable else {})


@pytest.mark.parametrize("case", MEAN_CASES, ids=str)
@pytest.mark.parametrize("backend", ["composed", "host"])
def test_mean_case(backend, case):
    with nd.use_backends(backend):
        check_mean_case(case)
    assert nd.stats().calls == nd.stats().backward_calls == {("masked_mean", backend): 1}
