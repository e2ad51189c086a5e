"""Loop in each op, in each direction, until Ctrl-C. It prints "running" when it is ready for one."""

import signal

import paddle

import normdispatch as nd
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
            if not backward or "KeyboardInterrupt" not in str(error):
                raise
for case in cases(5, 9):
    examine(case)
assert not nd.stats().fallbacks
