"""Check that each call raises while NORMDISPATCH_CPU_ISA is misspelt."""

import paddle
import pytest

import normdispatch as nd

for _ in range(2):
    with pytest.raises(nd.SettingError, match=r"NORMDISPATCH_CPU_ISA.*baseline"):
        nd.rms_norm(paddle.ones([2]))
