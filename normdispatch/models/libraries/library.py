"""The form of a library's rows."""

from collections.abc import Mapping
from typing import NamedTuple

from normdispatch.models.norms.formula import Formula
from normdispatch.models.replacement import Replacement, Skip
from normdispatch.models.substitution import Substitution

Row = Formula | Replacement | Skip


class Library(NamedTuple):
    name: str
    releases: tuple[str, ...]  # The rows were read from these.
    rows: Mapping[str, Row]  # A subclass needs no row of its own.
    functions: tuple[Substitution, ...] = ()  # Of two for one callee, the later one counts.
