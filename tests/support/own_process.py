"""A pytest plugin for tests whose process must start in a certain way, as when Paddle is to load a plug-in device.

A module asks for that with `pytestmark = own_process(start)`. Its tests are collected, selected and reported like any
others. Each is sent to a child pytest to be run, and neighbours with the same mark share one child.
"""

import contextlib
import multiprocessing
import subprocess
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from support.processes import python_command

TIME_LIMIT = 900  # A test that takes more seconds than this has hung.
_CHILD = pytest.StashKey()


def own_process(start, *arguments):
    """`start` is given an empty folder, and returns `python_command`'s keywords. `arguments` are for pytest."""
    return pytest.mark.own_process.with_args(start, *arguments)


def pytest_addoption(parser):
    parser.addoption("--serve-tests", type=int, metavar="FD", help="run the tests that a parent pytest asks for")


def pytest_configure(config):
    config.addinivalue_line("markers", "own_process: runs in a child process; see support/own_process.py")
    if config.option.serve_tests:
        config.pluginmanager.register(Server(Connection(config.option.serve_tests)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    for index, item in enumerate(items):
        if (mark := item.get_closest_marker("own_process")) and not config.option.serve_tests:
            items[index] = RemoteTest.from_parent(item.parent, name=item.name, recipe=mark.args)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    child = item.session.stash.get(_CHILD, None)
    if child and child.recipe != getattr(nextitem, "recipe", None):
        item.session.stash[_CHILD] = None
        child.finish()


class RemoteTest(pytest.Item):
    """Takes the place of a test in the parent, which so sets up none of its fixtures."""

    def __init__(self, *, recipe, **keywords):
        super().__init__(**keywords)
        self.recipe = recipe

    def reportinfo(self):
        return self.path, 0, self.name

    def runtest(self):
        stash = self.session.stash
        if not stash.get(_CHILD, None):
            files = {it.path: None for it in self.session.items if getattr(it, "recipe", None) == self.recipe}
            stash[_CHILD] = Child(self.recipe, files)
        # It is put back only if it answers, so that the test after a crash gets a new one.
        child, stash[_CHILD] = stash[_CHILD], None
        reports = child.run(self.nodeid)
        stash[_CHILD] = child
        if failures := [text for outcome, text in reports if outcome == "failed"]:
            pytest.fail("\n".join(failures), pytrace=False)
        if reasons := [text for outcome, text in reports if outcome == "skipped"]:
            pytest.skip(reasons[0])


class Child:
    def __init__(self, recipe, files):
        self.recipe = start, *arguments = recipe
        # Capturing at the level of files would lose the last words of a crash.
        arguments += ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider", "-p", __name__, "-m", "", *files]
        with contextlib.ExitStack() as stack:
            options = start(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            self._log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            self._connection, theirs = map(stack.enter_context, multiprocessing.Pipe())
            arguments.append(f"--serve-tests={theirs.fileno()}")
            command = python_command("import pytest; exit(pytest.main())", arguments=arguments, **options)
            streams = {"stdout": self._log, "stderr": self._log, "pass_fds": [theirs.fileno()]}
            self._process = stack.enter_context(subprocess.Popen(**command, **streams))
            stack.callback(self._process.kill)
            theirs.close()
            self._resources = stack.pop_all()

    def run(self, nodeid):
        """Returns the outcome and the text of the test's set-up, call and teardown."""
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send(nodeid)
            if self._connection.poll(TIME_LIMIT):
                return self._connection.recv()
        self.finish()
        pytest.fail("the test's process did not answer in time", pytrace=False)

    def finish(self):
        with self._resources:
            self._connection.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(60)
            if (status := self._process.returncode) != 0:
                self._log.seek(0)
                ending = "hung" if status is None else f"ended with status {status}"
                pytest.fail(f"the test's process {ending}\n{self._log.read()}", pytrace=False)


class Server:
    """The child's side."""

    def __init__(self, connection):
        self._connection, self._reports = connection, []

    def pytest_runtest_logreport(self, report):
        text = report.longrepr[-1] if isinstance(report.longrepr, tuple) else report.longreprtext
        self._reports.append((report.outcome, text + report.capstdout + report.capstderr))

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted("the tests could not be collected")
        items = {item.nodeid: item for item in session.items}
        with contextlib.suppress(EOFError):
            while True:
                # The next test is not known yet, so only the session's fixtures are kept.
                session.config.hook.pytest_runtest_protocol(item=items[self._connection.recv()], nextitem=session)
                self._connection.send(self._reports)
                self._reports.clear()
        session.testsfailed = 0  # The parent has reported those.
        return True
