"""A Paddle release that lacks a private symbol, or whose graph behaves otherwise, still gives right results."""

import ast
import json
import re
from pathlib import Path

import pytest

import normdispatch._paddle
from normdispatch._paddle.symbols import FOUND
from support.processes import run_python

PROGRAMS = Path(__file__).with_name("programs")
# Only a kernel or a command's child process calls these, and each of them survives an error.
OPTIONAL = {"_get_current_stream", "_get_current_custom_device_stream", "_xpu_get_current_stream"}
OPTIONAL |= {"_get_all_register_op_kernels", "_get_phi_kernel_name", "_Profiler", "_param_groups"}


def test_this_release_has_every_symbol():
    assert all(FOUND.values())


def test_every_private_attribute_that_is_used_is_declared():
    declared = {re.split("[.:]", path)[-1] for path in FOUND}
    for path in Path(normdispatch._paddle.__file__).parent.glob("*.py"):
        used = {it.attr for it in ast.walk(ast.parse(path.read_text())) if isinstance(it, ast.Attribute)}
        assert {name for name in used if re.match("_[a-z]", name)} <= declared | OPTIONAL, path.name


def test_without_any_one_symbol_results_are_right_on_the_composed_path_with_one_warning():
    paths = [path for path in FOUND if path.startswith("paddle")]
    assert len(paths) > 30
    run_python(PROGRAMS / "later_paddle.py", arguments=[json.dumps(paths)])


@pytest.mark.parametrize("situation", ["recompute", "ast", "sot"])
def test_the_first_use_may_come_while_paddle_is_busy(situation):
    """normdispatch imports Paddle lazily, so its self-test can be asked for inside a recompute or a trace."""
    run_python(PROGRAMS / "first_use.py", arguments=[situation])
