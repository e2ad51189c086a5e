import os

import pytest

from normdispatch.diagnostics.children import Children, Job

PID = Job("os:getpid", {})


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_job_that_fails_costs_no_other_job():
    jobs = [Job("os:abort", {}), Job("os:no_such_function", {}), Job("os:getcwd", {})]
    outcomes = Children().run("", jobs, most_children=1)
    assert [(it.failure, it.value) for it in outcomes] == [("crash", None), ("error", None), (None, os.getcwd())]


def test_children_are_reused_until_the_variables_change_and_none_is_left():
    with Children(devices=["cpu"]).reused() as children:
        children.run("", [PID, PID])
        pids = {child._process.pid for child in children.kept.idle}
        assert len(pids) == 2
        assert {it.value for it in children.run("", [PID] * 4)} <= pids

        jobs = [PID, Job("os:getenv", {"key": "A_VARIABLE"})]
        pid, value = (it.value for it in children.with_environment({"A_VARIABLE": "new"}).run("", jobs, 1))
        assert value == "new"
        assert not any(map(is_running, pids))
        assert is_running(pid)
    assert not is_running(pid)


@pytest.mark.parametrize("opens", ["start", "use"])
def test_a_card_in_exclusive_mode_fails_no_job_and_is_asked_only_once(tmp_path, opens):
    module = "diagnostics.programs.exclusive_card"
    variables = {"CARD_FOLDER": str(tmp_path), "CARD_OPENS": opens}
    with Children(variables, [module], devices=["cpu"]).reused() as children:
        for _ in range(2):
            assert [it.value for it in children.run("", [Job(f"{module}:use", {})] * 3)] == [1.0] * 3
    assert len(list(tmp_path.glob("refused-*"))) == 1
