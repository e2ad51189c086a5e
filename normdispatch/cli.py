"""The `normdispatch` command."""

from __future__ import annotations

import argparse
import io
import math
import os
import sys
from collections.abc import Sequence

from normdispatch import __version__
from normdispatch.diagnostics import DEFAULT_TIME_LIMIT
from normdispatch.diagnostics.check import make_check
from normdispatch.diagnostics.commands import Interrupted, examine, heeding_signals, open_workers
from normdispatch.diagnostics.render.results import Check, Printable, Report
from normdispatch.diagnostics.render.terminal import show
from normdispatch.diagnostics.report import make_report
from normdispatch.diagnostics.workers import StartError
from normdispatch.errors import ScriptError, SettingError
from normdispatch.run import run
from normdispatch.testing.suites import SUITES

_FAILED, _UNUSABLE, _BY_SIGNAL = 1, 2, 128


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or (words[0].startswith("-") and words[0] not in ("-h", "--help", "--version")):
        words.insert(0, "report")
    options = (grammar := parser()).parse_args(words)
    if options.command == "run":
        return run(_script_of(options) or grammar.error("run needs a script, or -m and a module"))
    result: Printable | None
    try:
        with heeding_signals():
            result, code = _run(options)
    except (ScriptError, SettingError, StartError) as error:
        print(f"normdispatch: {error}", file=sys.stderr)
        return _UNUSABLE
    except Interrupted as interrupted:
        result, code = interrupted.so_far, _BY_SIGNAL + interrupted.number
    try:
        if result is not None:
            _print(result, options.format)
    except BrokenPipeError:  # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return code


def _script_of(options: argparse.Namespace) -> list[str]:
    """Return what would follow `python`."""
    script: list[str] = options.script[options.script[:1] == ["--"] :] if options.module is None else options.script
    return script if options.module is None else ["-m", *options.module, *script]


def _run(options: argparse.Namespace) -> tuple[Printable, int]:
    if options.command == "doctor":
        return examine(_script_of(options), options.device, options.steps, options.time_limit, options.save), 0
    if options.imports:
        sys.path.append(os.getcwd())  # It goes last, so that a checkout does not hide the installed package.
    with open_workers(imports=options.imports, time_limit=options.time_limit) as workers:
        if options.command == "report":
            found = make_report(workers, options.device, options.op, options.dtype, options.bench, options.save)
            return Report(**vars(found)), 0
        check = make_check(workers, options.backend, options.device, options.op, options.dtype)
    return Check(**vars(check)), 0 if check.passed else _FAILED


def _print(result: Printable, form: str | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A plugin's words may not fit the terminal's encoding.
    if form is None:
        show(result.blocks(False))
    else:
        print(result.to_json() if form == "json" else result.to_markdown().rstrip())
    sys.stdout.flush()


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="normdispatch", description="Find out what a device or a backend really does."
    )
    parser.add_argument("--version", action="version", version=f"normdispatch {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    report = commands.add_parser("report", help="test every op on every device, and advise (the default)")
    report.add_argument("--bench", action="store_true", help="also time the chosen backends beside composed ops")
    check = commands.add_parser("check", help="run all cases on one backend, with fallback off; exit 1 if any fails")
    check.add_argument("backend")
    for command in (report, check):
        command.add_argument("--device", action="append", help="such as cpu, gpu or npu:1; default: one of each type")
        command.add_argument("--op", action="append", help=f"{', '.join(SUITES)}, or an op of a plugin")
        command.add_argument("--dtype", action="append", help="float32, float64, float16, bfloat16")
        command.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="a plugin that is not installed",
        )
    doctor = commands.add_parser(
        "doctor",
        help="find and cure the faulty kernels in your own script, which runs a few times",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [its arguments ...]",
    )
    runner = commands.add_parser(
        "run",
        help="run your script as it is, with Paddle's kernels checked and the missing ones supplied",
        usage="%(prog)s (SCRIPT | -m MODULE) [its arguments ...]",
    )
    for command in (doctor, runner):
        command.add_argument("script", nargs=argparse.REMAINDER, help="what would follow `python`")
        command.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    doctor.add_argument("--device", help="the script's default device, such as npu or npu:1; default: Paddle's")
    doctor.add_argument(
        "--steps",
        type=_count,
        default=2,
        metavar="N",
        help="optimizer steps, or else calls of a model, after which a run ends (default: %(default)d)",
    )
    for command in (report, doctor):
        command.add_argument(
            "--save", metavar="FOLDER", help="write a script for each faulty kernel there, for its vendor"
        )
    for command in (report, check, doctor):
        command.add_argument(
            "--time-limit",
            type=_seconds,
            default=DEFAULT_TIME_LIMIT,
            metavar="SECONDS",
            help="after which a kernel counts as hung (default: %(default)g)",
        )
        forms = command.add_mutually_exclusive_group()
        forms.add_argument("--json", dest="format", action="store_const", const="json", help="for programs")
        forms.add_argument("--markdown", dest="format", action="store_const", const="markdown", help="for bug reports")
    return parser


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e6:
        raise argparse.ArgumentTypeError(f"must be a number of seconds above 0 and below a million, not {text!r}")
    return seconds
