"""Every private Paddle call of the core, each with what happens on a release that lacks it."""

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

# A build from source calls itself 0.0.0, so only the releases that are known to be too old are refused.
if paddle.__version__.startswith(("1.", "2.")):
    raise ImportError(f"normdispatch needs PaddlePaddle 3.0 or later, not {paddle.__version__}")

# All are imported now, so that the list of missing symbols is complete before the first call.
from normdispatch._paddle import devices, engine, tensors, tracing

__all__ = ["devices", "engine", "tensors", "tracing"]
