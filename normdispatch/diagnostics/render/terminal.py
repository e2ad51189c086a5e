"""Printing through rich: in colour and with progress on a terminal, and as plain text anywhere else."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from rich import progress, table
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text

from normdispatch.diagnostics.render.document import Block, Code, Entries, Heading, Paragraph

_WIDEST, _WIDEST_LABEL = 120, 24


def _is_decorated(stream: TextIO | None) -> bool:
    return (
        stream is not None and stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    )


def show(blocks: Sequence[Block]) -> None:
    width = min(Console().width, _WIDEST) if sys.stdout.isatty() else 80
    if _is_decorated(sys.stdout):
        _print(Console(width=width), blocks)
    else:
        print(plain_text(blocks, width))


def plain_text(blocks: Sequence[Block], width: int) -> str:
    text = io.StringIO()
    _print(Console(file=text, width=width, color_system=None, force_terminal=False, force_jupyter=False), blocks)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _print(console: Console, blocks: Sequence[Block]) -> None:
    for index, block in enumerate(blocks):
        if index and isinstance(block, Heading):
            console.print()
        # A wrapped line of code could not be pasted.
        console.print(_renderable(block), soft_wrap=isinstance(block, Code))


def _renderable(block: Block) -> RenderableType:
    if isinstance(block, Heading):
        return Text(block.text, "bold underline" if block.level == 1 else "bold")
    if isinstance(block, Paragraph):
        return Text(block.text, block.style)
    if isinstance(block, Code):
        return Text(block.text, "cyan")
    grid = table.Table.grid(padding=(0, 2 if isinstance(block, Entries) else 1))
    if isinstance(block, Entries):
        grid.add_column(overflow="fold", max_width=_WIDEST_LABEL)
        grid.add_column(overflow="fold")
        for label, sentence in block.rows:
            grid.add_row(Text(*label), Text(sentence))
        return Padding.indent(grid, 2)
    for column, _ in enumerate(block.header):
        grid.add_column(overflow="fold", no_wrap=column == 0)
    grid.add_row(*(Text(title, "bold") for title in block.header))
    for row in block.rows:
        grid.add_row(*(Text(*span) for span in row))
    return grid


@contextlib.contextmanager
def showing_progress() -> Iterator[Callable[[str, int, int], None]]:
    """The function takes a title, the jobs that are done, and all the jobs."""
    if not _is_decorated(sys.stderr):
        yield lambda title, done, total: None
        return
    title = progress.TextColumn("{task.description}", markup=False)
    columns = progress.SpinnerColumn(), title, progress.BarColumn(24), progress.MofNCompleteColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("")
        yield lambda title, done, total: bar.reset(task, description=title, completed=done, total=total)


@contextlib.contextmanager
def announcing_runs(warning: str) -> Iterator[Callable[[int, str], None]]:
    """A log gets a line for each run, since the runs may take an hour."""
    print(warning, file=sys.stderr, flush=True)
    if not _is_decorated(sys.stderr):
        yield lambda number, purpose: print(f"Run {number}: {purpose}", file=sys.stderr, flush=True)
        return
    with Console(stderr=True).status("") as status:
        yield lambda number, purpose: status.update(Text(f"Run {number}: {purpose}"))
