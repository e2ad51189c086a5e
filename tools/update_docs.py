"""Fills the parts of the manual that come from the code and from benchmarks/results.

Such a part stands between `<!-- begin: NAME ARGUMENTS -->` and `<!-- end -->`, where NAME is one of WRITERS.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from normdispatch import cli

ROOT = Path(__file__).parents[1]
_RATIO = re.compile(r"([a-z][a-z ]*) (\d+\.\d+)(x|%| MB| µs| ms| s| calls)( MISSES)?")
_THREADS = re.compile(r", \d+ thread\(s\)")
_WORK = {
    "prefill": "SmolLM2-135M, prefill",
    "generate": "SmolLM2-135M, generate",
    "generate_bfloat16": "The same, ours in bfloat16",
    "bert": "BERT-base, inference",
    "bert_training": "BERT-base, training",
    "resnet": "ResNet-50, inference",
}


class Figure(NamedTuple):
    value: float
    is_missed: bool
    section: str
    row: str
    label: str
    unit: str

    def __str__(self) -> str:
        digits = 2 if self.unit in ("x", "%", " µs") or 0 < self.value < 10 else 0
        text = f"{self.value:,.{digits}f}{self.unit.replace('x', '')}"
        return f"**{text}**" if self.is_missed else text


def figures_of(benchmark: str) -> list[Figure]:
    """A section's title follows an empty line. The summary at the end repeats the misses."""
    text = (ROOT / "benchmarks/results" / f"{benchmark}.txt").read_text()
    sections = [it.splitlines() for it in f"\n{text}".split("\n\n")[1:-1]]
    return [
        Figure(float(value), bool(missed), title, row, label, unit)
        for title, *lines in sections
        for row, _, rest in (line.partition("  ") for line in lines)
        for label, value, unit, missed in _RATIO.findall(rest)
    ]


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, it))} |" for it in (heads, ["---"] * len(heads), *rows))


def _grouped(figures: Iterable[Figure], key: Callable[[Figure], str]) -> dict[str, list[Figure]]:
    groups: dict[str, list[Figure]] = {}
    for it in figures:
        groups.setdefault(key(it), []).append(it)
    return groups


def _range(figures: Sequence[Figure]) -> str:
    return " to ".join(dict.fromkeys([str(min(figures)), str(max(figures))]))


def _whole_models() -> dict[str, list[Figure]]:
    return _grouped(figures_of("whole_models"), lambda it: _WORK[it.row.partition(",")[0]])


def headline() -> str:
    rows = [(work, _range(figures)) for work, figures in _whole_models().items()]
    return _table(
        ["Enabled and patched, on one thread and on two", "Speed over transformers on torch in float32"], rows
    )


def whole_models() -> str:
    return _table(["Work", "One thread", "Two threads"], ([work, *it] for work, it in _whole_models().items()))


def results(benchmark: str) -> str:
    """The ratio to the fastest peer is the usual one, and needs no label."""
    groups = _grouped(figures_of(benchmark), lambda it: it.row).items()
    cells = ((row, ", ".join(f"{it.label} {it}".removeprefix("peer ") for it in figures)) for row, figures in groups)
    return _table(["Work", "Result"], cells)


def ranges(benchmark: str) -> str:
    """A section's figures get their labels only if it has several kinds. Each miss is named with its row."""
    rows = []
    for title, figures in _grouped(figures_of(benchmark), lambda it: it.section).items():
        met = _grouped((it for it in figures if not it.is_missed), lambda it: it.label)
        has_labels = len({it.label for it in figures}) > 1
        parts = [f"{label} " * has_labels + _range(found) for label, found in met.items()]
        parts += [f"{it.label} " * has_labels + f"{it} for {it.row}" for it in figures if it.is_missed]
        rows.append((title, "; ".join(parts)))
    return _table(["Measure", "Result"], rows)


def ops() -> str:
    heads = {"peer": "Speed over the fastest peer", "paddle": "Speed over Paddle", "memcpy": "Time over a copy's"}
    rows = []
    for work, figures in _grouped(figures_of("ops"), lambda it: _THREADS.sub("", it.section)).items():
        kinds, met = _grouped(figures, lambda it: it.label), sum(not it.is_missed for it in figures)
        rows.append([work, *(_range(kinds[it]) if it in kinds else "" for it in heads), f"{met} of {len(figures)}"])
    return _table(["Work", *heads.values(), "Targets met"], rows)


def products() -> str:
    groups = _grouped(
        figures_of("products"), lambda it: it.section.capitalize().replace("gflops", "GFLOPS").replace("gb/s", "GB/s")
    )
    return _table(["Work", "Share of the peak"], ((work, _range(it)) for work, it in groups.items()))


def zoo() -> str:
    groups = _grouped(figures_of("patched_models"), lambda it: f"{it.section}, {it.row.rpartition(', ')[2]}").items()
    rows = ([work, *map(_range, _grouped(figures, lambda it: it.label).values())] for work, figures in groups)
    return _table(["Work", "Enabled", "Enabled and patched"], rows)


def signatures(*names: str) -> str:
    lines = []
    for module, _, name in (f"normdispatch.{it}".rpartition(".") for it in names):
        function = getattr(importlib.import_module(module), name)
        bare = [it.replace(annotation=it.empty) for it in inspect.signature(function).parameters.values()]
        summary = inspect.cleandoc(function.__doc__).partition("\n\n")[0].replace("\n", " ")
        lines.append(f"- `nd{module.removeprefix('normdispatch')}.{name}{inspect.Signature(bare)}`. {summary}")
    return "\n".join(lines)


def commands() -> str:
    (choice,) = (it for it in cli.parser()._actions if isinstance(it, argparse._SubParsersAction))
    options: dict[tuple[str, str], list[str]] = {}
    for name, command in choice.choices.items():
        for it in command._actions[1:]:
            if it.option_strings:
                spelt = f"`{it.option_strings[0]}{f' {it.metavar}' if it.metavar else ''}`"
                options.setdefault((spelt, str(it.help) % vars(it)), []).append(name)
    purposes = _table(
        ["Command", "What it does"], ((f"`normdispatch {it.dest}`", it.help) for it in choice._choices_actions)
    )
    rows = ((option, ", ".join(names), meaning) for (option, meaning), names in options.items())
    return f"{purposes}\n\n{_table(['Option', 'Commands', 'Meaning'], rows)}"


def picture() -> str:
    """Each bar ends at the worse of the work's two figures."""
    left, scale, bars = 190, 150, _whole_models()
    bottom, parts = 30 + 26 * len(bars), []
    for top, (work, figures) in zip(itertools.count(30, 26), bars.items()):
        end = left + round(scale * min(figures).value)
        parts += [
            f'<text x="{left - 8}" y="{top + 14}" text-anchor="end">{work}</text>',
            f'<rect x="{left}" y="{top}" width="{end - left}" height="18" fill="#4c78a8"/>',
            f'<text x="{end + 6}" y="{top + 14}">{min(figures).value:.2f}</text>',
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{bottom + 6}"',
            '  font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            f'<path d="M{left + scale} 22V{bottom}" stroke="black" stroke-dasharray="4"/>',
            f'<text x="{left + scale}" y="16" text-anchor="middle">torch</text>\n</svg>\n',
        ]
    )


WRITERS: dict[str, Callable[..., str]] = {
    it.__name__: it for it in (headline, whole_models, results, ranges, ops, products, zoo, signatures, commands)
}


def current_pages() -> dict[Path, str]:
    """Return what each file should hold."""

    def fill(found: re.Match[str]) -> str:
        name, *arguments = found[1].split()
        return f"<!-- begin: {found[1]} -->\n\n{WRITERS[name](*arguments)}\n\n<!-- end -->"

    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    texts = {it: re.sub(r"(?s)<!-- begin: (.*?) -->.*?<!-- end -->", fill, it.read_text()) for it in pages}
    return texts | {ROOT / "docs/speed.svg": picture()}


if __name__ == "__main__":
    for path, text in current_pages().items():
        path.write_text(text)
