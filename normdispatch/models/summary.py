"""The result of `patch` records which layers changed and which were skipped, and can undo the changes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from normdispatch.nn.class_swap import ClassSwap

_PATTERNS_SHOWN = 4
_OTHER_OPS = "Other ops are guarded only under nd.enable(), or `normdispatch run your_script.py`."


@dataclass(frozen=True)
class PatchedLayer:
    """A layer that runs through normdispatch. `name` is its path in the model, and empty for the model itself."""

    name: str
    class_name: str
    description: str
    already_patched: bool


@dataclass(frozen=True)
class SkippedLayer:
    """A layer that was left as it is."""

    name: str
    class_name: str
    reason: str


class Patch:
    """What `patch` did to a model. Print it for a summary, or read `patched`, `skipped` and `notes`."""

    def __init__(
        self,
        model_name: str,
        changes: Iterable[ClassSwap],
        patched: Iterable[PatchedLayer],
        skipped: Iterable[SkippedLayer],
        notes: Iterable[str],
    ) -> None:
        self.patched = tuple(patched)
        self.skipped = tuple(skipped)
        self.notes = tuple(notes)
        self._model_name = model_name
        self._changes = list(changes)

    def undo(self) -> None:
        """Restore every layer in `patched`, those of an earlier call included. A second call does nothing."""
        while self._changes:
            self._changes.pop().undo()

    def __repr__(self) -> str:
        lines = [self._headline()]
        lines += _grouped("patched", ((it.name, f"{it.class_name} -> {it.description}") for it in self.patched))
        lines += _grouped("skipped", ((it.name, f"{it.class_name}: {it.reason}") for it in self.skipped))
        lines += (f"  note: {note}" for note in self.notes)
        return "\n".join([*lines, _OTHER_OPS])

    def _headline(self) -> str:
        count = len(self.patched)
        earlier = sum(layer.already_patched for layer in self.patched)
        headline = f"{self._model_name}: {count} {'layer' if count == 1 else 'layers'} patched"
        if earlier:
            headline += f" ({earlier} by an earlier call)"
        headline += f", {len(self.skipped)} skipped"
        return f"{headline} (undone)" if self.patched and not self._changes else headline


def _grouped(verb: str, names_and_outcomes: Iterable[tuple[str, str]]) -> Iterator[str]:
    names_by_outcome = defaultdict(list)
    for name, outcome in names_and_outcomes:
        names_by_outcome[outcome].append(name)
    for outcome, names in names_by_outcome.items():
        yield f"  {verb} {len(names)} x {outcome}"
        yield f"    at {_abbreviate(names)}"


def _abbreviate(names: list[str]) -> str:
    """Fold `layers.0.norm, layers.1.norm` into `layers.*.norm`."""
    names_by_pattern = defaultdict(list)
    for name in names:
        names_by_pattern[re.sub(r"\b\d+\b", "*", name)].append(name or "(the model itself)")
    patterns = [pattern if len(alike) > 1 else alike[0] for pattern, alike in names_by_pattern.items()]
    hidden = sum(len(alike) for alike in list(names_by_pattern.values())[_PATTERNS_SHOWN:])
    return ", ".join(patterns[:_PATTERNS_SHOWN]) + (f" and {hidden} more" if hidden else "")
