"""The shim can fail. The bugs that stop the process are in test_emulated.py."""

import numpy as np
import pytest
from emulation import ASCENDING, DESCENDING, WITHOUT_PADDLE, run_planted, schedule, take_events

from normdispatch_cuda.launch import CudaError

pytestmark = WITHOUT_PADDLE


def test_a_missing_barrier_shows_in_another_order_as_poison():
    with schedule(ASCENDING):
        assert (run_planted("lacks_a_barrier") == 1).all()
    with schedule(DESCENDING):
        assert np.isnan(run_planted("lacks_a_barrier")[1:]).all()


@pytest.mark.parametrize("name", ["skips_a_barrier", "skips_a_shuffle"])
def test_threads_that_do_not_all_meet_fail_the_launch(name):
    with pytest.raises(CudaError, match="CUDA_ERROR_LAUNCH_FAILED"):
        run_planted(name)
    fault = " ".join(take_events()[-1])
    assert "threads diverged" in fault
    assert "planted.cu" in fault
