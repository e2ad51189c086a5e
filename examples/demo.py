"""Run a model in bfloat16 and on a faulty device, without normdispatch and with it. `make demo` runs this."""

import os
import subprocess
import sys
import warnings

import numpy as np
from numpy.typing import NDArray

warnings.filterwarnings("ignore", "No ccache found")  # Paddle says this on import.

import paddle  # noqa: E402

import normdispatch as nd  # noqa: E402
from support.devices import device_environment  # noqa: E402


def output_of_the_model(device: str, dtype: str) -> NDArray[np.float32]:
    paddle.set_device("cpu")
    paddle.seed(0)
    model = paddle.nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=256, activation="gelu")
    model.eval()
    x = paddle.randn([2, 16, 64])
    paddle.set_device(device)
    model.to(device, dtype)
    return np.asarray(model(x.to(device, dtype)).astype("float32").numpy())


def compare(device: str, dtype: str) -> None:
    right = output_of_the_model("cpu", "float32")
    print("  Stock Paddle:      ", end="")
    try:
        print(f"its largest error is {np.abs(output_of_the_model(device, dtype) - right).max():.1g}")
    except RuntimeError as error:
        print(f"{str(error).partition('. ')[0]}.")
    with nd.enable(), warnings.catch_warnings(record=True) as caught:
        print(
            f"  Under nd.enable(): its largest error is {np.abs(output_of_the_model(device, dtype) - right).max():.1g}"
        )
    for it in caught:
        print(f"  {it.category.__name__}: {it.message}")


def main() -> None:
    print("A transformer layer in bfloat16 on the CPU, against float32:")
    compare("cpu", "bfloat16")
    print("\nThe same layer in float32, on a test device whose GELU is 10% too large:", flush=True)
    # Paddle loads its devices on import, so this part needs a new process.
    device = device_environment("acme", "gelu:always=off10,contiguous:never=none")
    subprocess.run([sys.executable, __file__, "acme"], env=os.environ | device | {"GLOG_minloglevel": "1"}, check=True)


if __name__ == "__main__":
    compare(sys.argv[1], "float32") if sys.argv[1:] else main()
