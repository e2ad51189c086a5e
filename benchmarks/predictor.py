"""What the predictor's guard gains and costs, on PP-OCRv5's mobile models. Each way runs in a process of its own."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import random_models
from random_models import DETECTOR, RECOGNISER

import normdispatch as nd
from timing import Ratio, Scoreboard, megabytes

_PAGE = 1248, 1760  # This is A4 at 150 dots to the inch.


def _runner(folder: str, name: str, has_onednn: bool) -> Callable[[], float]:
    image = random_models.page(*_PAGE) if name == DETECTOR else random_models.page().crop((0, 36, 320, 84))
    x = np.repeat(random_models.as_input(image), 1 if name == DETECTOR else 6, 0)
    config = paddle.inference.Config(*(f"{folder}/{name}/inference.{it}" for it in ("json", "pdiparams")))
    config.enable_mkldnn() if has_onednn else config.disable_mkldnn()
    config.enable_new_ir(), config.enable_new_executor()  # These are PaddleX's settings.
    config.set_optimization_level(3), config.enable_memory_optim(), config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)

    def run() -> float:
        start = time.perf_counter()
        predictor.get_input_handle("x").copy_from_cpu(x)
        predictor.run()
        predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        return time.perf_counter() - start

    return run


def _measure(folder: str, name: str, way: str) -> None:
    start = time.perf_counter()
    if way == "enabled":
        nd.enable()
    run = _runner(folder, name, way != "oneDNN off")
    run()
    first = time.perf_counter() - start
    warm = statistics.median(run() for _ in range(5))
    print(json.dumps([first, warm, megabytes("VmHWM")]))


def _in_a_child(*arguments: str) -> Any:
    ended = subprocess.run([sys.executable, __file__, *arguments], capture_output=True, text=True, check=True)
    return json.loads(ended.stdout.splitlines()[-1])


def main() -> None:
    board = Scoreboard()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NORMDISPATCH_CACHE_DIR"] = folder
        random_models.prepare(Path(folder))
        board.section("PP-OCRv5")
        for name, (title, peer) in {DETECTOR: ("Detector", "oneDNN off"), RECOGNISER: ("Recogniser", "stock")}.items():
            ways = {peer: peer, "enabled": "enabled", "enabled, at a later start": "enabled"}
            figures = {label: _in_a_child(folder, name, way) for label, way in ways.items()}
            for label, (first, warm, peak) in figures.items():
                times = [Ratio("first result", first, unit=" s"), Ratio("later ones", 1e3 * warm, unit=" ms")]
                board.row(f"{title}, {label}", {}, [*times, Ratio("peak", peak, unit=" MB")])
            if name == DETECTOR:
                (_, slow, more), (_, fast, less) = figures[peer], figures["enabled"]
                ratios = [Ratio("speed", slow / fast, 2.5), Ratio("memory", less / more, at_most=1)]
                board.row("Detector, enabled over oneDNN off", {}, ratios)
        # The two take turns, so that a slow spell of the machine hits both alike.
        stock = _runner(folder, RECOGNISER, True)
        with nd.enable():
            ours = _runner(folder, RECOGNISER, True)
            ratio = statistics.median([ours() / stock() for _ in range(60)][10:])
        board.row("Recogniser, enabled over stock, taking turns", {}, [Ratio("time", ratio, at_most=1.02)])
    print(board.summary())


if __name__ == "__main__":
    _measure(*sys.argv[1:]) if sys.argv[1:] else main()
