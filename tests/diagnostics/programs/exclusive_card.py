"""Importing this puts the devices in exclusive mode: one process at a time can hold the file `card` in CARD_FOLDER.

CARD_OPENS says when a process claims it: at its "start", or at its first "use" of a device.
"""

import fcntl
import os
import time
from pathlib import Path

import paddle

import normdispatch as nd

FOLDER = Path(os.environ["CARD_FOLDER"])
card = os.open(FOLDER / "card", os.O_CREAT | os.O_RDWR)
to_tensor = paddle.to_tensor


@nd.hookimpl
def normdispatch_kernels():
    return []


def claim():
    try:
        fcntl.flock(card, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        (FOLDER / f"refused-{os.getpid()}").touch()
        raise RuntimeError("the device is busy") from None


def claiming_to_tensor(*arguments, **keywords):
    claim()
    return to_tensor(*arguments, **keywords)


def use():
    """This job lasts until the other child has been refused, so that the two always overlap."""
    while not any(FOLDER.glob("refused-*")):
        time.sleep(0.01)
    return float(paddle.to_tensor(1.0))


if os.environ["CARD_OPENS"] == "start":
    claim()
paddle.to_tensor = claiming_to_tensor
