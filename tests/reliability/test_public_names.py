"""Released names and signatures keep working. For a release, run this file as a script; the diff may only add."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import normdispatch
import normdispatch.kit
import normdispatch.testing
import normdispatch_cpu
from normdispatch.diagnostics import command_line, findings, machine
from normdispatch.diagnostics.check import Check
from normdispatch.diagnostics.doctor.diagnosis import Diagnosis, Fault
from normdispatch.diagnostics.report import Report
from normdispatch.dispatch.op import OPS

SNAPSHOT = Path(__file__).with_name("public_names.txt")
MODULES = normdispatch, normdispatch.nn, normdispatch.compat, normdispatch.kit, normdispatch.testing, normdispatch_cpu


def signature(function):
    """Without annotations, which may be reworded."""
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return str(inspect.Signature(parameters))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if inspect.isfunction(value) else "")
    elif issubclass(value, BaseException):
        yield f"{name} is a {value.__base__.__name__}"
    else:
        yield name + signature(value)
        ours = [base for base in value.__mro__ if base.__module__.startswith("normdispatch")]
        for member, item in sorted(
            {member: item for base in reversed(ours) for member, item in vars(base).items()}.items()
        ):
            if not member.startswith("_") and (inspect.isfunction(item) or isinstance(item, property)):
                yield from describe(f"{name}.{member}", item)


def public_names():
    for module in MODULES:
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for name, op in sorted(OPS.items()):
        yield f"kernel {name}({', '.join(op.positional)}) with {', '.join(sorted(op.features)) or 'no features'}"
    for record in (Report, Check, Diagnosis, Fault, *vars(findings).values(), *vars(machine).values()):
        if dataclasses.is_dataclass(record) and not record.__module__.endswith("children"):
            yield f"json {record.__name__}: {', '.join(field.name for field in dataclasses.fields(record))}"
    for name, parser in command_line._parser()._actions[-1].choices.items():
        yield f"command {name}: {' '.join(option for action in parser._actions for option in action.option_strings)}"


def still_holds(released, current):
    """A function may have gained parameters with defaults at its end, a kernel's op features, and JSON fields."""
    if released.startswith(("json ", "command ")):
        (old, old_words), (new, words) = (line.replace(",", "").partition(": ")[::2] for line in (released, current))
        return old == new and set(old_words.split()) <= set(words.split())
    if released.startswith("kernel "):
        (old, old_features), (new, features) = (line.partition(" with ")[::2] for line in (released, current))
        return old == new and set(old_features.split(", ")) <= {*features.split(", "), "no features"}
    return bool(re.fullmatch(re.escape(released).removesuffix(r"\)") + r"((, \*)?(, \w+=[^,]+)*\))?", current))


@pytest.mark.parametrize(
    ("released", "current", "holds"),
    [
        ("f(x, y=1)", "f(x, y=1, *, z=None)", True),
        ("f(x, y=1)", "f(x, y=10)", False),
        ("f(x)", "f(x, y)", False),
        ("f", "format", False),
        ("json F: a, b", "json F: a, b, c", True),
        ("json F: a, b", "json F: a, c", False),
        ("kernel f(x) with a, c", "kernel f(x) with a, b, c", True),
        ("kernel f(x) with a, c", "kernel f(x) with a, b", False),
    ],
)
def test_what_counts_as_a_break(released, current, holds):
    assert still_holds(released, current) == holds


def test_every_name_of_the_snapshot_is_still_there():
    current = set(public_names())
    changed = set(SNAPSHOT.read_text().splitlines()) - current
    assert [line for line in changed if not any(still_holds(line, it) for it in current)] == []


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(public_names()) + "\n")
