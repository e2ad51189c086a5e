"""Loop in each op, in each direction, until Ctrl-C. It prints "running" when it is ready for one."""

import signal

import paddle

import normdispatch as nd
from normdispatch.testing.run import CaseRun, run_case
from support.workload import cases

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
for case in cases(256, 1024):
    run = CaseRun(case)
    run.call()
    for backward in (False, True):
        outputs = list(run.call())
        try:
            with paddle.enable_grad():  # as with no_grad, a signal at the very edge of a block skips its exit
                print("running", flush=True)
                while True:
                    paddle.autograd.backward(outputs, retain_graph=True) if backward else run.call()
        except KeyboardInterrupt:
            pass
        except (OSError, RuntimeError) as error:  # as Paddle wraps whatever a hook raises
            if not backward or "KeyboardInterrupt" not in str(error):
                raise
for case in cases(5, 9):
    run_case(case)
assert not nd.stats().fallbacks
