"""Each line of each release's `public_names.txt` still holds. The README says what the kinds of line mean."""

import builtins
import functools
import importlib
import inspect
import json
import re
import subprocess
import sys
from importlib.metadata import entry_points
from operator import attrgetter

import paddle
import pytest

import normdispatch as nd
from normdispatch.dispatch.op import OPS
from released.stored import FILES, RELEASES, load_json
from support.processes import TESTS, run_python

SYCL = TESTS.parent / "plugins" / "normdispatch-sycl" / "src"
# The lines of 0.1.0 name the record that was behind each object of the JSON.
RECORDS = {
    "Report": "report",
    "Machine": "report.machine",
    "Plugin": "report.machine.plugins",
    "Backend": "report.machine.backends",
    "DeviceReport": "report.devices",
    "Cell": "report.devices.cells",
    "Loss": "report.devices.cells.losses",
    "Primitive": "report.devices.primitives",
    "Advice": "report.devices.advice",
    "Timing": "report.devices.timings",
    "Check": "check",
    "Row": "check.rows",
    "Failure": "check.failures",
}
KINDS = "normdispatch", "attributes ", "kernel ", "json ", "command ", "variable ", "script "


def lines(kind=""):
    """Return each release and line of a kind, without the word that names the kind."""
    return [
        (release, line.removeprefix(kind) if kind.endswith(" ") else line)
        for release in RELEASES
        for line in (FILES / release / "public_names.txt").read_text().splitlines()
        if line.startswith(kind)
    ]


def missing(kind, names_of):
    """Return the names that lines of the form `subject: name, name` list, and that their subjects lack today."""
    listed = [(release, *line.split(": ")) for release, line in lines(kind)]
    assert listed
    lacking = {(release, it): set(re.split(",? ", names)) - set(names_of(release, it)) for release, it, names in listed}
    return {subject: names for subject, names in lacking.items() if names}


def test_every_line_is_of_a_kind_that_is_checked():
    assert [line for _, line in lines() if not line.startswith(KINDS)] == []


def exported(path):
    modules = "normdispatch.nn", "normdispatch.compat", "normdispatch.kit", "normdispatch.testing"
    module = next((it for it in modules if path.startswith(f"{it}.")), path.partition(".")[0])
    name = path.removeprefix(f"{module}.")
    assert name.partition(".")[0] in importlib.import_module(module).__all__, f"{path} is not exported"
    return attrgetter(name)(sys.modules[module])


def signature(function):
    """Without annotations, which may be reworded."""
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return str(inspect.Signature(parameters))


def takes_the_same_calls(released, current):
    """A function may have gained parameters with defaults at its end."""
    return bool(re.fullmatch(re.escape(released[:-1]) + r"((, )?\*)?((, |(?<=\())\w+=[^,]+)*\)", current))


@pytest.mark.parametrize(
    ("released", "current", "holds"),
    [
        ("(x, y=1)", "(x, y=1, *, z=None)", True),
        ("()", "(z=None)", True),
        ("(x, y=1)", "(x, y=10)", False),
        ("(x, y=1)", "(x, *, y=1)", False),
        ("(x)", "(x, y)", False),
        ("(x)", "(xy=1)", False),
    ],
)
def test_what_counts_as_a_break(released, current, holds):
    assert takes_the_same_calls(released, current) == holds


def still_holds(line):
    path, parameters, base = re.fullmatch(r"([\w.]+)(\(.*\))?(?: is a (\w+))?", line).groups()
    value = exported(path)
    if base:
        return issubclass(value, getattr(builtins, base, None) or getattr(nd, base))
    return not parameters or takes_the_same_calls(parameters, signature(value))


def test_every_name_is_exported_with_its_signature():
    # The changelog names this one change of a default.
    pinned = [line.replace("verify='first'", "verify='periodic'") for _, line in lines("normdispatch")]
    assert [it for it in pinned if not still_holds(it)] == []


def returned_class(function, **bad_arguments):
    """A real call takes seconds. One that fails at once still imports the class, wherever that is defined."""
    with pytest.raises((nd.SettingError, nd.ScriptError)):
        function(**bad_arguments)
    annotation = inspect.signature(function).return_annotation
    if inspect.isclass(annotation):
        return annotation
    ours = [module for name, module in sys.modules.items() if name.startswith("normdispatch.")]
    (found,) = {vars(module)[annotation] for module in ours if annotation in vars(module)}
    return found


@pytest.fixture
def results(register):
    """An object of each kind that a user or a plugin is handed."""

    class UnknownRMSNorm(paddle.nn.Layer):
        pass

    calls, x, cpu = [], paddle.ones([2, 4]), importlib.import_module("normdispatch_cpu")
    register(lambda *inputs: 1 / 0, supports=calls.append)
    with pytest.warns(nd.DispatchWarning):
        nd.rms_norm(x, paddle.ones([4]))
    patch = nd.patch(paddle.nn.Sequential(paddle.nn.LayerNorm(4), UnknownRMSNorm()))
    return {
        "patch()": patch,
        "patch().patched[]": patch.patched[0],
        "patch().skipped[]": patch.skipped[0],
        "explain()": nd.explain(nd.rms_norm, x),
        "stats()": nd.stats(),
        "stats().fallbacks[]": nd.stats().fallbacks[0],
        "settings()": nd.settings(),
        "device_of()": nd.device_of(x),
        "call": calls[0],
        "call.inputs[]": calls[0].inputs["x"],
        "report()": returned_class(nd.report, dtype="misspelt"),
        "doctor()": returned_class(nd.doctor, script="missing.py"),
        "normdispatch_cpu.settings()": cpu.settings(),
        "normdispatch_cpu.pool_usage()": cpu.pool_usage(),
    }


def test_every_result_has_its_attributes(results):
    def attributes(release, name):
        result = results[name]
        return [*dir(result), *(inspect.signature(result).parameters if inspect.isclass(result) else ())]

    assert missing("attributes ", attributes) == {}


def test_every_op_gives_its_kernels_the_same_arguments_and_knows_their_features():
    for release, line in lines("kernel "):
        op, positional, features = re.fullmatch(r"(.+)\((.*)\) with (.+)", line).groups()
        assert ", ".join(OPS[op].signature.positional) == positional, (release, op)
        assert set(features.split(", ")) - {"no features"} <= OPS[op].signature.features, (release, op)


def test_every_json_field_is_in_a_stored_file():
    """`test_json.py` compares those files with what the commands write today."""

    def fields(release, path):
        command, *keys = RECORDS.get(path, path).split(".")
        objects = [load_json(f"{release}/{command}")]
        for key in keys:
            values = [it[key] for it in objects if it[key]]
            objects = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return {name for it in objects for name in it}

    assert missing("json ", fields) == {}


@functools.cache
def options_of(command):
    words = [sys.executable, "-m", "normdispatch", command, "--help"]
    printed = subprocess.run(words, cwd=TESTS, capture_output=True, text=True, check=True, timeout=300).stdout
    # An option's entry starts a line. The same word may also appear in another option's help.
    entries = re.findall(r"^  (-\S.*?)(?:  |$)", re.sub(r"\x1b\[[\d;]*m", "", printed), re.MULTILINE)
    return re.findall(r"(?<!\S)-[\w-]+", " ".join(entries))


def test_every_command_has_its_options():
    assert missing("command ", lambda release, command: options_of(command)) == {}


def test_every_script_is_installed():
    assert {name for _, name in lines("script ")} <= entry_points(group="console_scripts").names


def test_every_variable_reaches_its_setting():
    found = [re.fullmatch(r"(\w+)=(\S+) sets (\S+) to (.+)", line).groups() for _, line in lines("variable ")]
    expected = {setting: json.loads(value) for *_, setting, value in found}
    environment = {name: text for name, text, *_ in found}
    program = TESTS / "released" / "programs" / "read_variables.py"
    child = run_python(program, arguments=expected, path=[SYCL], **environment)
    assert json.loads(child.stdout.splitlines()[-1]) == expected
