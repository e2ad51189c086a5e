"""Print how many threads a call starts, in this process and in children forked during a call."""

import os
import signal
import threading

import paddle

import normdispatch as nd


def threads_started_by(x):
    before = len(os.listdir("/proc/self/task"))
    assert (nd.rms_norm(x, epsilon=0.0).numpy() == 1).all()
    return len(os.listdir("/proc/self/task")) - before


def keep_calling():
    while not done.is_set():
        nd.rms_norm(large, epsilon=0.0)


small, large = paddle.ones([4, 1024]), paddle.ones([1024, 1024])
print(threads_started_by(small), threads_started_by(large), threads_started_by(large), flush=True)
done = threading.Event()
caller = threading.Thread(target=keep_calling)
caller.start()
for _ in range(5):
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(threads_started_by(large))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
done.set()
caller.join()
