import pytest

import normdispatch as nd
from normdispatch.ops.rms_norm.cases import CASES
from support.rms_norm import check_case


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("backend", ["cpu", "composed", "host"])
def test_case(backend, case):
    dtypes = {*case.dtypes.values(), *(value for value in case.options.values() if isinstance(value, str))}
    if backend == "cpu" and "float64" in dtypes and len(dtypes) > 1:
        with nd.use_backends(backend), pytest.raises(nd.NoKernelError, match="float64 is mixed"):
            check_case(case)
        return
    with nd.use_backends(backend):
        check_case(case)
    assert nd.stats().calls == {("rms_norm", backend): 1}
    assert nd.stats().backward_calls == ({} if case.name == "inference" else nd.stats().calls)
