"""Real gloo ranks on loopback."""

import contextlib
import socket
import subprocess
import tempfile
import textwrap
import time
from pathlib import Path

from support.processes import python_command

_PRELUDE = "import paddle.distributed; paddle.distributed.init_parallel_env()\n"
_RUN_FILE = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"


def _free_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in sockets]


def run_ranks(program, count, timeout=120, check=True, *, arguments=(), **environment):
    """Run a program on each of `count` ranks, after init_parallel_env(). Any that outlives the deadline is killed."""
    if isinstance(program, Path):
        program, arguments = _RUN_FILE, (program, *arguments)
    endpoints = _free_addresses(count)
    environment |= {
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_TRAINERS_NUM": str(count),
        "PADDLE_MASTER": endpoints[0],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
    }
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, endpoint in enumerate(endpoints):
            # Files, since a rank that fills a pipe would block while we wait for another.
            logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2)]
            own = {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint}
            command = python_command(_PRELUDE + textwrap.dedent(program), arguments=arguments, **environment, **own)
            process = stack.enter_context(subprocess.Popen(**command, stdout=logs[0], stderr=logs[1]))
            stack.callback(process.kill)
            ranks.append((process, logs))
        results = [_finished(process, logs, deadline) for process, logs in ranks]
    report = "\n".join(f"rank {rank}: {r.returncode}\n{r.stdout}{r.stderr}" for rank, r in enumerate(results))
    assert all(result.returncode is not None for result in results), f"a rank missed the deadline\n{report}"
    assert not check or not any(result.returncode for result in results), report
    return results


def _finished(process, logs, deadline):
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(max(0, deadline - time.monotonic()))
    for log in logs:
        log.seek(0)
    return subprocess.CompletedProcess(process.args, process.returncode, *(log.read() for log in logs))
