from pathlib import Path

import paddle
import pytest

from released.stored import FILES, load_pickle
from support.processes import run_python

UNPICKLE_FIRST = Path(__file__).parent / "programs" / "unpickle_first.py"


@pytest.mark.parametrize("name", ["0.1.0/table_rows", "0.1.0/batch_norm_net", "0.2.0/paddle_norms"])
def test_a_pickle_can_be_the_first_to_import_normdispatch(name):
    if name != "0.1.0/table_rows" and paddle.__version__.startswith(("3.0.", "3.1.", "3.2.")):
        pytest.skip("this Paddle cannot unpickle a parameter")
    child = run_python(UNPICKLE_FIRST, arguments=[FILES / f"{name}.pickle"])
    assert int(child.stdout.split()[-1]) == len(load_pickle(name))
