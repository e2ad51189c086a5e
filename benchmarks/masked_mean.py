"""masked_mean beside the product and sum that model code writes, in Paddle, torch and torch.compile."""

from __future__ import annotations

from typing import Any

import paddle
import torch

import normdispatch as nd
import peers
from timing import COLUMNS, OURS, PADDLE, Scoreboard, against_paddle, median_microseconds, speed_up

SHAPE = 4096, 4096


def mean_times(mask_shape: tuple[int, int]) -> dict[str, float]:
    """The peers are given the count, so they only multiply and sum."""
    arrays = 1 + peers.normal(*SHAPE), peers.normal(*mask_shape) > 0
    count = float(arrays[1].mean()) * arrays[0].size
    values, mask = (peers.to_paddle(array, "float32") for array in arrays)
    torch_values, torch_mask = (peers.to_torch(array, "float32") for array in arrays)

    def by_product(values: Any, mask: Any) -> Any:
        return (values * mask).sum() / count

    compiled = peers.compiled(by_product)
    contenders = {
        OURS: lambda: nd.masked_mean(values, mask),
        PADDLE: lambda: by_product(values, mask),
        "torch": lambda: by_product(torch_values, torch_mask),
        "compile": lambda: compiled(torch_values, torch_mask),
    }
    with paddle.no_grad(), torch.no_grad():
        peers.check_agreement({name: run() for name, run in contenders.items()}, "float32")
        return median_microseconds(contenders)


def forward(board: Scoreboard) -> None:
    board.section(f"masked_mean of {list(SHAPE)}, float32, {torch.get_num_threads()} thread(s)", COLUMNS[:4])
    for mask_shape in ((SHAPE[0], 1), (1, SHAPE[1]), SHAPE):
        times = mean_times(mask_shape)
        board.row(f"mask {list(mask_shape)}", times, [against_paddle(times), speed_up(times, 1.5)])
