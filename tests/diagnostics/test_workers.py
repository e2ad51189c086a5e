import os

import psutil
import pytest

from normdispatch.diagnostics.workers import Job, Workers

PID = Job("os:getpid")


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_job_that_fails_costs_no_other_job():
    jobs = [Job("os:abort"), Job("os:no_such_function"), Job("os:getcwd")]
    with Workers() as workers:
        outcomes = workers.run("", jobs, alone=True)
    assert [(it.failure, it.value) for it in outcomes] == [("crash", None), ("raises", None), (None, os.getcwd())]


def test_workers_are_reused_until_the_variables_change_and_none_is_left():
    with Workers(devices=["cpu"]) as workers:
        workers.run("", [PID, PID])
        pids = {child.pid for it in workers.pool.idle for child in psutil.Process(it._keeper.pid).children()}
        assert len(pids) == 2
        assert {it.value for it in workers.run("", [PID] * 4)} <= pids

        jobs = [PID, Job("os:getenv", ["A_VARIABLE"])]
        pid, value = (it.value for it in workers.with_environment({"A_VARIABLE": "new"}).run("", jobs, alone=True))
        assert value == "new"
        assert not any(map(is_running, pids))
        assert is_running(pid)
    assert not is_running(pid)


@pytest.mark.parametrize("opens", ["start", "use"])
def test_a_card_in_exclusive_mode_fails_no_job_and_is_asked_only_once(tmp_path, opens):
    module = "diagnostics.programs.exclusive_card"
    variables = {"CARD_FOLDER": str(tmp_path), "CARD_OPENS": opens}
    with Workers(variables, [module], devices=["cpu"]) as workers:
        for _ in range(2):
            assert [it.value for it in workers.run("", [Job(f"{module}:use")] * 3)] == [1.0] * 3
    assert len(list(tmp_path.glob("refused-*"))) == 1
