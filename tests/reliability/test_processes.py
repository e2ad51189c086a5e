"""Forks, Ctrl-C, exhausted memory and the interpreter's exit. Each runs in a child, which must also exit cleanly."""

import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from support.processes import python_command, run_python

PROGRAMS = Path(__file__).with_name("programs")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and an enforced address-space limit")


def test_forked_loader_workers_train_and_the_parent_exits_with_live_graphs():
    result = run_python(PROGRAMS / "fork_and_exit.py")
    assert result.stdout.splitlines()[-1] == "released None"
    assert "Traceback" not in result.stderr


def test_ctrl_c_stops_a_call_and_the_library_works_on():
    interrupts = 0
    with subprocess.Popen(
        **python_command(PROGRAMS / "interrupted_calls.py"), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        watchdog = threading.Timer(120, child.kill)  # a lost interrupt would leave it looping
        watchdog.start()
        output = []
        for line in child.stdout:
            output.append(line)
            if line == "running\n":
                time.sleep(0.02)  # into the loop; the test holds wherever the signal lands
                child.send_signal(signal.SIGINT)
                interrupts += 1
        watchdog.cancel()
    assert (child.returncode, interrupts) == (0, 16), "".join(output)


def test_exhausted_memory_is_an_error_that_blames_no_kernel_in_any_op_or_direction():
    # Otherwise malloc keeps freed memory, which the limit does not cover.
    run_python(
        PROGRAMS / "exhausted_memory.py", timeout=120, MALLOC_MMAP_THRESHOLD_="1000000", NORMDISPATCH_NUM_THREADS="1"
    )
