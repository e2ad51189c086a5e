"""A result laid out once, for the terminal and for Markdown. All its text is literal: none is read as markup."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

GOOD, NOTABLE, BAD, QUIET, PLAIN = "green", "yellow", "bold red", "dim", ""

_MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]<>|&~#!@$]|(?<![a-zA-Z0-9])_|_(?![a-zA-Z0-9])|:(?=//)|(?<=www)\.")


class Span(NamedTuple):
    text: str
    style: str = PLAIN


class Heading(NamedTuple):
    text: str
    level: int


class Paragraph(NamedTuple):
    text: str
    style: str = PLAIN


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Span]]


class Entries(NamedTuple):
    """Labels, each with its sentence."""

    rows: Sequence[tuple[Span, str]]


class Code(NamedTuple):
    text: str


Block = Heading | Paragraph | Table | Entries | Code


def section(title: str, level: int, rows: Sequence[tuple[Span, str]]) -> list[Block]:
    """Return a heading and its entries, or nothing if there are no entries."""
    return [Heading(title, level), Entries(rows)] if rows else []


def markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(filter(None, map(_markdown, blocks))) + "\n"


def _markdown(block: Block) -> str:
    if isinstance(block, Heading):
        return f"{'#' * (block.level + 1)} {_escaped(block.text)}"
    if isinstance(block, Paragraph):
        return _escaped(block.text)
    if isinstance(block, Entries):
        return "\n".join(_list_item(label.text, text) for label, text in block.rows)
    if isinstance(block, Code):
        fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", block.text)))
        return f"{fence}\n{block.text}\n{fence}"
    rows = [map(_escaped, block.header), ["---"] * len(block.header), *(map(_table_cell, row) for row in block.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _list_item(label: str, text: str) -> str:
    return f"- {_escaped(text)}" if label == "-" else f"- **{_escaped(label)}**: {_escaped(text)}"


def _table_cell(span: Span) -> str:
    return f"**{_escaped(span.text)}**" if span.style == BAD else _escaped(span.text)


def _escaped(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", text)


def format_error(error: float | None) -> str:
    return "-" if error is None else f"{error:.0e}".replace("e-0", "e-") if error else "0"
