"""What must be settled before the package imports Paddle."""

import os
import sys


def is_command_line() -> bool:
    """The command leaves Paddle to its children, which keeps out Paddle's noise and any crash of a plug-in's start."""
    arguments = getattr(sys, "argv", None) or [""]
    if arguments[0] == "-m":  # until Python has found the module
        return "".join(sys.orig_argv[-len(arguments) :][:1]) in ("normdispatch", "-mnormdispatch")
    return os.path.basename(arguments[0]) in ("normdispatch", "normdispatch.exe")


def require_paddle() -> None:
    try:
        import paddle
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        raise ModuleNotFoundError(
            "normdispatch needs PaddlePaddle 3.0 or later. Install the build for your hardware: "
            "`pip install paddlepaddle` for CPUs and plug-in devices, or paddlepaddle-gpu or paddlepaddle-xpu "
            "by Paddle's own instructions.",
            name="paddle",
        ) from None

    # A build from source calls itself 0.0.0.
    if paddle.__version__.startswith(("1.", "2.")):
        raise ImportError(f"normdispatch needs PaddlePaddle 3.0 or later, not {paddle.__version__}")
