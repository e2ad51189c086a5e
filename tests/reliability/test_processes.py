"""Forks, Ctrl-C, exhausted memory and the interpreter's exit. Each runs in a child, which must also exit cleanly."""

import signal
import subprocess
import sys
import threading
import time

import pytest

from support.processes import python_command, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and an enforced address-space limit")


def test_forked_loader_workers_train_and_the_parent_exits_with_live_graphs():
    source = """
    import atexit, os, threading
    late = []
    atexit.register(lambda: print("released", late.clear()))  # first, so it runs after Paddle has shut down

    import numpy as np, paddle, normdispatch as nd
    from normdispatch.ops.examination import Examination, examine
    from support.workload import POOLED, cases

    CASES = cases(*POOLED)

    class Steps(paddle.io.Dataset):
        def __len__(self):
            return len(CASES)

        def __getitem__(self, index):
            nd.reset_stats()
            examine(CASES[index])
            return np.array([os.getpid(), any(backend == "cpu" for _, backend in nd.stats().calls)])

    nd.configure(num_threads=2, strict=True)
    live = [Examination(case) for case in CASES]
    for examination in live:  # the workers inherit threads, pooled memory and graphs
        examination.forward()
    loader = paddle.io.DataLoader(Steps(), num_workers=2, use_shared_memory=False, timeout=120)
    pids, on_cpu = np.concatenate([batch.numpy() for batch in loader]).T
    assert len(set(pids) - {os.getpid()}) == 2 and on_cpu.tolist() == [1] * 6 + [0] * 2

    live[0].backward()
    x = live[0].inputs["x"]
    cycle = [paddle.grad(nd.rms_norm(x), x, create_graph=True), nd.rms_norm(x).numpy(), threading.local()]
    cycle[-1].graph = nd.rms_norm(x)[1:]
    cycle.append(cycle)
    late.append(live.pop(1))
    """
    result = run_python(source)
    assert result.stdout.splitlines()[-1] == "released None"
    assert "Traceback" not in result.stderr


def test_ctrl_c_stops_a_call_and_the_library_works_on():
    source = """
    import signal, paddle, normdispatch as nd
    from normdispatch.ops.examination import Examination, examine
    from support.workload import cases

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    for case in cases(256, 1024):
        examination = Examination(case)
        examination.call()
        for backward in (False, True):
            outputs = list(examination.call())
            try:
                with paddle.enable_grad():  # as with no_grad, a signal at the very edge of a block skips its exit
                    print("running", flush=True)
                    while True:
                        paddle.autograd.backward(outputs, retain_graph=True) if backward else examination.call()
            except KeyboardInterrupt:
                pass
            except (OSError, RuntimeError) as error:  # as Paddle wraps whatever a hook raises
                assert backward and "KeyboardInterrupt" in str(error), error
    for case in cases(5, 9):
        examine(case)
    assert not nd.stats().fallbacks
    """
    interrupts = 0
    with subprocess.Popen(
        **python_command(source), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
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
    source = """
    import contextlib, gc, resource, paddle, pytest, normdispatch as nd, normdispatch_cpu
    from normdispatch.ops.examination import examine
    from support.workload import cases

    @contextlib.contextmanager
    def without_room(error, words=None):
        gc.collect()
        normdispatch_cpu.empty_pool()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (24 << 20), limits[1]))
        with pytest.raises(error, match=words):
            yield
        resource.setrlimit(resource.RLIMIT_AS, limits)

    gc.freeze()
    x, keep = paddle.ones([1024, 9216]), paddle.ones([1, 9216], "bool")
    x.stop_gradient = False
    mean, variance = paddle.zeros([9216]), paddle.ones([9216])
    calls = [
        lambda x: nd.rms_norm(x),
        lambda x: nd.add_rms_norm(x, x)[0],
        lambda x: nd.mask_add(x, keep),
        lambda x: nd.masked_softmax(x, keep),
        lambda x: nd.masked_mean(x, keep),
        # The scores fail first. Paddle's BLAS exits or hangs if it is the one to find no memory.
        lambda x: nd.attention(x[:, :1].reshape([1, -1, 1, 1]), *[variance.reshape([1, -1, 1, 1])] * 2),
        lambda x: nd.batch_norm(x, mean, variance),
        lambda x: nd.batch_norm(x, mean, variance, training=True),
    ]
    for call in calls:
        before = mean.tolist()
        with without_room(MemoryError):
            call(x)
        assert mean.tolist() == before
        y = call(x)
        # The limit is set by a hook, once Paddle has made the incoming gradient.
        with contextlib.ExitStack() as stack:
            room = without_room((MemoryError, OSError, RuntimeError), "(?i)memory")
            y.register_hook(lambda grad: stack.enter_context(room))
            y.backward(retain_graph=True)  # or what it frees would make room
        assert x.grad is None and paddle.is_grad_enabled()
        del y
    for case in cases(5, 9):
        examine(case)
    assert not nd.stats().fallbacks
    """
    # Otherwise malloc keeps freed memory, which the limit does not cover.
    run_python(source, timeout=120, MALLOC_MMAP_THRESHOLD_="1000000", NORMDISPATCH_NUM_THREADS="1")
