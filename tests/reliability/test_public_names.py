"""Released names and signatures keep working. For a release, run this file as a script; the diff may only add."""

import dataclasses
import inspect
from pathlib import Path

import normdispatch
import normdispatch.kit
import normdispatch.testing
import normdispatch_cpu
from normdispatch.diagnostics import command_line, findings, machine
from normdispatch.diagnostics.check import Check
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
    for record in (Report, Check, *vars(findings).values(), *vars(machine).values()):
        if dataclasses.is_dataclass(record) and not record.__module__.endswith("children"):
            yield f"json {record.__name__}: {', '.join(field.name for field in dataclasses.fields(record))}"
    for name, parser in command_line._parser()._actions[-1].choices.items():
        yield f"command {name}: {' '.join(option for action in parser._actions for option in action.option_strings)}"


def test_every_name_of_the_snapshot_is_still_there():
    assert set(SNAPSHOT.read_text().splitlines()) - set(public_names()) == set()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(public_names()) + "\n")
