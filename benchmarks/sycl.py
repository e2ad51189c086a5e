"""The SYCL kernels beside the composed path, on the default device. Use an otherwise idle machine."""

from __future__ import annotations

from collections.abc import Callable

import paddle

import normdispatch as nd
from normdispatch.ops.batch_norm.cases import Case as BatchNormCase
from normdispatch.ops.case import AnyCase
from normdispatch.ops.layer_norm.cases import Case as LayerNormCase
from normdispatch.ops.masks.cases import Case as MaskCase
from normdispatch.ops.masks.cases import Mask
from normdispatch.ops.rms_norm.cases import Case as RmsNormCase
from normdispatch.testing.run import CaseRun
from timing import OURS, Ratio, Scoreboard, median_microseconds

WIDTH = 4096


def cases(rows: int, dtype: str) -> list[AnyCase]:
    scores, mask = (1, 4, rows // 4, WIDTH), Mask((1, 1, rows // 4, WIDTH), dtype)
    return [
        RmsNormCase("", (rows, WIDTH), dict.fromkeys(("x", "weight"), dtype)),
        RmsNormCase("", (rows, WIDTH), dict.fromkeys(("x", "weight", "residual"), dtype)),
        LayerNormCase("", (rows, WIDTH), dict.fromkeys(("x", "weight", "bias"), dtype)),
        LayerNormCase("", (rows, WIDTH), dict.fromkeys(("x", "weight", "bias", "residual"), dtype)),
        *(MaskCase(op, "", scores, dtype, mask) for op in ("mask_add", "masked_softmax")),
        BatchNormCase("", (rows // 32, 32, 64, 64), dtype),
    ]


def step(run: CaseRun, backends: tuple[str, ...], trainable: tuple[str, ...]) -> Callable[[], None]:
    inputs, grads = [run.inputs[name] for name in trainable], [it.detach() for it in run.call()]

    def once() -> None:
        with nd.use_backends(*backends), paddle.set_grad_enabled(bool(inputs)):
            outputs = run.call()
            if inputs:
                paddle.grad(list(outputs), inputs, grads)
        paddle.device.synchronize()

    return once


def main() -> None:
    print(f"Paddle {paddle.__version__} on {paddle.get_device()}")
    board = Scoreboard()
    for dtype in ("float32", "bfloat16"):
        board.section(dtype, (OURS, "composed"))
        for rows in (128, 1024):
            for case in cases(rows, dtype):
                run = CaseRun(case)
                for label, trainable in (("forward", ()), ("training", case.trainable)):
                    ours, composed = (step(run, it, trainable) for it in (("sycl", "composed"), ("composed",)))
                    nd.reset_stats()
                    ours()
                    if others := [op for op, backend in nd.stats().calls if backend != "sycl" and "running" not in op]:
                        raise SystemExit(f"{others[0]} did not run on the sycl backend")
                    times = median_microseconds({OURS: ours, "composed": composed})
                    ratio = Ratio("composed", times["composed"] / times[OURS], at_least=3)
                    board.row(f"{case.op} {rows} {label}", times, [ratio])
    print(board.summary())


if __name__ == "__main__":
    main()
