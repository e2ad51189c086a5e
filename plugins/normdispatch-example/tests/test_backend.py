import paddle

import normdispatch as nd
from normdispatch.testing import check_backend


def test_every_case_that_the_backend_takes_passes():
    assert check_backend("example") > 0


def test_a_row_that_is_too_wide_is_refused():
    x, weight = paddle.ones([1, 16385]).cpu(), paddle.ones([16385]).cpu()
    reasons = dict(nd.explain(nd.rms_norm, x, weight).candidates)
    assert "at most 16384" in reasons["example"]
