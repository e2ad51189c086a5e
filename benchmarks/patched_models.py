"""The tests' model zoo, enabled and patched, against stock, on one thread: at real widths, and as tiny as in the tests.

Run it in the environment with PaddleNLP, with `tests` on PYTHONPATH. Arguments choose models by name. A model has two
layers and a small vocabulary, since more layers would only repeat the same work.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import statistics
import sys
import time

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
COLUMNS = "stock", "enabled", "patched"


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


def compare(board: Scoreboard, name: str, sizes: zoo.Sizes, rounds: int) -> None:
    stock = zoo.build(name, sizes)
    nd.patch(patched := copy.deepcopy(stock))
    for work in [inference, training, *[decoding] * bool(zoo.ZOO[name].generates)]:
        nd.reset_stats()
        seconds: dict[str, list[float]] = {label: [] for label in COLUMNS}
        # The first third pays for the guard's checks, and the ways take turns so that a slow spell hits all.
        for _ in range(rounds):
            for label, model in zip(COLUMNS, (stock, stock, patched), strict=True):
                with contextlib.nullcontext() if label == "stock" else nd.enable():
                    work(name, model, sizes) if sizes is zoo.TINY else None  # `enable` has emptied the caches.
                    start = time.perf_counter()
                    work(name, model, sizes)
                    seconds[label].append(time.perf_counter() - start)
        if nd.stats().fallbacks or not nd.stats().calls:
            raise SystemExit(f"these are not the cpu backend's figures: {nd.stats()}")
        times = {label: statistics.median(it[rounds // 3 :]) * 1e6 for label, it in seconds.items()}
        ratios = [Ratio(label, times["stock"] / times[label], at_least=WITHIN_NOISE) for label in COLUMNS[1:]]
        board.row(f"{name}, {work.__name__}", times, ratios)


def main(names: list[str]) -> None:
    board = Scoreboard()
    board.section("The zoo at real widths, on 128 tokens", COLUMNS)
    for name in names:
        compare(board, name, SIZES.get(name, BASE), 3)
    board.section("The tiny zoo", COLUMNS)
    for name in names:
        compare(board, name, zoo.TINY, 15)
    print(board.summary())


if __name__ == "__main__":
    main(sys.argv[1:] or list(zoo.ZOO))
