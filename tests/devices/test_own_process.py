"""A test that runs in its own process must be able to fail."""

import re
from pathlib import Path

from support.processes import run_python

PROGRAM = Path(__file__).with_name("programs") / "every_outcome.py"


def test_each_outcome_is_reported_for_its_own_test_and_a_crash_spares_the_next():
    without_paddle = "--noconftest", "-o", "filterwarnings="
    arguments = "-v", "-p", "no:cacheprovider", "-p", "support.own_process", *without_paddle, PROGRAM
    output = run_python("import pytest; exit(pytest.main())", arguments=arguments, check=False).stdout
    assert re.findall(r"::test_(\w+) ([A-Z]+)", output) == [
        ("fails", "FAILED"),
        ("skips", "SKIPPED"),
        ("crashes", "FAILED"),
        ("passes", "PASSED"),
        ("teardown", "FAILED"),
        ("exit", "PASSED"),
        ("exit", "ERROR"),
    ]
    for words in ("'hello' == 'goodbye'", "last words", "status 3", "in the teardown", "status 4"):
        assert words in output
