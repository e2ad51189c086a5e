"""Every measured speed-up over the fastest peer, as one picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

_TICKS = (0.25, 0.5, 1, 1.5, 2, 4, 8, 16)


def plot_speed_ups(speed_ups: Mapping[str, Sequence[float]], path: str) -> None:
    """`speed_ups` is by section, whose title ends in its count of threads."""
    ops = list(dict.fromkeys(title.rpartition(", ")[0] for title in speed_ups))
    counts = list(dict.fromkeys(title.rpartition(", ")[2] for title in speed_ups))
    figure = Figure((9, 1.2 + 0.45 * len(ops)), layout="constrained")
    axes = figure.add_subplot()
    for position, count in enumerate(counts):
        shift = 0.3 * (position - (len(counts) - 1) / 2)
        points = [(value, row + shift) for row, op in enumerate(ops) for value in speed_ups.get(f"{op}, {count}", ())]
        axes.scatter(*zip(*points, strict=True), s=22, alpha=0.7, marker="os^"[position % 3], label=count)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS])
    axes.minorticks_off()
    axes.set_yticks(range(len(ops)), ops)
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.set_xlabel("Speed-up over the fastest peer; a point for each shape")
    axes.legend()
    figure.savefig(path, dpi=100)
