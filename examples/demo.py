"""Show the device, the backend that normdispatch chooses there, and its error and speed beside composed Paddle."""

import functools
import timeit
import warnings
from collections.abc import Callable

import numpy as np

warnings.filterwarnings("ignore", "No ccache found")  # Paddle says this on import; nothing here compiles

import paddle  # noqa: E402

import normdispatch as nd  # noqa: E402

EPSILON = 1e-6
SHAPES = [(1, 4096), (128, 4096), (2048, 4096)]


def composed_paddle(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float) -> paddle.Tensor:
    return paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * x * weight


def microseconds(function: Callable[[], object]) -> float:
    function()
    calls = max(1, int(0.02 / timeit.timeit(function, number=1)))
    return min(timeit.repeat(function, number=calls, repeat=5)) / calls * 1e6


def compare(shape: tuple[int, int]) -> None:
    x, weight = paddle.randn(shape), paddle.rand(shape[-1:])
    exact = x.numpy().astype(np.float64)
    exact = exact / np.sqrt((exact * exact).mean(-1, keepdims=True) + EPSILON) * weight.numpy()
    calls = [functools.partial(function, x, weight, EPSILON) for function in (nd.rms_norm, composed_paddle)]
    errors = [np.abs(call().numpy() - exact).max() for call in calls]
    ours, theirs = map(microseconds, calls)
    size = f"{shape[0]} x {shape[1]}"
    print(f"{size:>12}{errors[0]:>10.1e}{errors[1]:>10.1e}{ours:>11,.0f}{theirs:>11,.0f}{theirs / ours:>9.1f}x")


def main() -> None:
    x = paddle.ones([1, 4096])
    print(f"Paddle {paddle.__version__}, device {nd.device_of(x)}\n")
    print(nd.explain(nd.rms_norm, x, x[0]))
    print(f"\n{'float32':>12}{'largest error':>20}{'microseconds':>22}")
    print(f"{'':>12}{'ours':>10}{'Paddle':>10}{'ours':>11}{'Paddle':>11}{'speed-up':>10}")
    for shape in SHAPES:
        compare(shape)
    print(f"\n{nd.stats()}")


if __name__ == "__main__":
    main()
