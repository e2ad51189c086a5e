"""The tests' model zoo at real widths, patched against stock, on one thread.

Run it in the environment with PaddleNLP, with `tests` on PYTHONPATH. Arguments choose models by name. A model has two
layers and a small vocabulary, since more layers would only repeat the same work.
"""

from __future__ import annotations

import copy
import dataclasses
import os
import statistics
import sys
import time
from collections.abc import Callable

os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", NORMDISPATCH_NUM_THREADS="1")

import paddle

import normdispatch as nd
from models import zoo
from timing import Ratio, Scoreboard

BASE = zoo.Sizes(width=768, heads=12, layers=2, vocabulary=512, batch=1, length=128, image=224)
SIZES = {
    "Qwen2": dataclasses.replace(BASE, width=896, heads=14),
    "Bloom": dataclasses.replace(BASE, width=1024, heads=16),
    "ChatGLMv2": dataclasses.replace(BASE, width=4096, heads=32, layers=1, length=32),
    "Transformer": dataclasses.replace(BASE, width=512, heads=8),
    "GroupNorm net": dataclasses.replace(BASE, width=320, heads=32, image=128),
}
WITHIN_NOISE = 0.97
ROUNDS = 7


def inference(name: str, model: paddle.nn.Layer, sizes: zoo.Sizes) -> None:
    model.eval()
    with paddle.no_grad():
        zoo.ZOO[name].run(model, sizes)


def training(name: str, model: paddle.nn.Layer, sizes: zoo.Sizes) -> None:
    model.train()
    zoo.loss_of(zoo.ZOO[name].run(model, sizes)).backward()
    model.clear_gradients(set_to_zero=False)


def decoding(name: str, model: paddle.nn.Layer, sizes: zoo.Sizes) -> None:
    zoo.generate(name, model, dataclasses.replace(sizes, length=1))


def compare(board: Scoreboard, name: str, sizes: zoo.Sizes, works: list[Callable[..., None]], target: float) -> None:
    models = {"stock": zoo.build(name, sizes)}
    models["patched"] = copy.deepcopy(models["stock"])
    nd.patch(models["patched"])
    for work in works:
        nd.reset_stats()
        seconds: dict[str, list[float]] = {label: [] for label in models}
        # The first round pays for the guard's checks, and the models take turns so that a slow spell hits both.
        for _ in range(1 + ROUNDS):
            for label, model in models.items():
                start = time.perf_counter()
                work(name, model, sizes)
                seconds[label].append(time.perf_counter() - start)
        if nd.stats().fallbacks or not nd.stats().calls:
            raise SystemExit(f"these are not the cpu backend's figures: {nd.stats()}")
        ratio = statistics.median(a / b for a, b in zip(seconds["stock"][1:], seconds["patched"][1:], strict=True))
        times = {label: statistics.median(it[1:]) * 1e6 for label, it in seconds.items()}
        board.row(f"{name}, {work.__name__}", times, [Ratio("stock", ratio, at_least=target)])


def main(names: list[str]) -> None:
    board = Scoreboard()
    if "BERT" in names:
        board.section("BERT-base's shape at 512 tokens", ["patched", "stock"])
        compare(board, "BERT", dataclasses.replace(BASE, length=512), [inference, training], 1.25)
    board.section("The zoo at 128 tokens", ["patched", "stock"])
    for name in names:
        works = [inference, training, *[decoding] * bool(zoo.ZOO[name].generates)]
        compare(board, name, SIZES.get(name, BASE), works, WITHIN_NOISE)
    print(board.summary())


if __name__ == "__main__":
    main(sys.argv[1:] or list(zoo.ZOO))
