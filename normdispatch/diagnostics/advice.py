"""Finds the variables that work around a device's faults. Nothing is advised that a child process has not tried."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from normdispatch.diagnostics.audit import ROW_OF, audit_primitives, black_list_variable, in_order, value_in
from normdispatch.diagnostics.children import Children
from normdispatch.diagnostics.findings import FATAL, OK, Advice, Cell, Primitive
from normdispatch.dispatch.contract import family

Rerun = Callable[[Children, Sequence[Cell]], Sequence[Cell]]

_DISABLE = "NORMDISPATCH_DISABLE"
STRIDE_FLAG = "FLAGS_use_stride_kernel"
_COMPOSED = "composed"
_MOST_ROUNDS = 5


class _Setting(NamedTuple):
    variable: str
    value: str  # This is a flag's whole value, or an entry of a list.


def find_advice(
    children: Children, device: str, cells: Sequence[Cell], primitives: Sequence[Primitive], rerun: Rerun
) -> Advice | None:
    """Return None if nothing is faulty. `rerun` measures cells again in other children, and keeps their order."""
    findings = _Findings(children, device, cells, primitives, rerun)
    original = tuple(findings.faults())
    if not original:
        return None

    faults = dict.fromkeys(original)
    tried: dict[_Setting, set[str]] = {}  # Each has the faults that it was meant to fix.
    for _ in range(_MOST_ROUNDS):  # Fixing one fault can uncover the next.
        proposals = list(findings.proposals(tried))
        if not proposals:
            break
        for name, setting in proposals:
            tried.setdefault(setting, set()).add(name)
        findings.remeasure(tried, targeted={name for name, _ in proposals})
        faults |= dict.fromkeys(findings.faults())

    useful = [setting for setting, names in tried.items() if not names.isdisjoint(findings.passing())]
    if not useful:
        return Advice({}, (), original)
    if len(useful) < len(tried):
        findings.remeasure(useful, targeted=())
    cured = tuple(name for name in faults if name in findings.passing())
    return Advice(_variables(children, useful), cured, tuple(findings.faults()))


def shell_line(advice: Advice) -> str:
    """Return the export command, or an empty string if nothing helped."""
    assignments = [f"{name}={shlex.quote(value)}" for name, value in advice.variables.items()]
    return " ".join(["export", *assignments]) if assignments else ""


def _variables(children: Children, settings: Collection[_Setting]) -> dict[str, str]:
    """Turn settings into variables. A list keeps the entries that the user gave it."""
    variables: dict[str, str] = {}
    for variable, value in settings:
        earlier = "" if variable == STRIDE_FLAG else variables.get(variable, value_in(children, variable))
        variables[variable] = ",".join(dict.fromkeys(filter(None, [*earlier.split(","), *value.split(",")])))
    return dict(sorted(variables.items()))


def _name(cell: Cell) -> str:
    return f"{cell.op} {cell.dtype} {cell.phase}"


class _Findings:
    """The cells and primitives of a device, as measured under the latest settings."""

    def __init__(
        self, children: Children, device: str, cells: Sequence[Cell], primitives: Sequence[Primitive], rerun: Rerun
    ) -> None:
        self._children, self._device, self._rerun = children, device, rerun
        self._cells = {_name(cell): cell for cell in cells if cell.status != OK}
        self._primitives = tuple(primitives)
        self._paddle_settings: set[_Setting] = set()

    def faults(self) -> list[str]:
        names = [primitive.name for primitive in self._primitives if primitive.is_faulty]
        return names + [name for name, cell in self._cells.items() if cell.is_faulty]

    def passing(self) -> set[str]:
        names = {primitive.name for primitive in self._primitives if not primitive.is_faulty}
        return names | {name for name, cell in self._cells.items() if cell.status == OK}

    def proposals(self, tried: Collection[_Setting]) -> Iterator[tuple[str, _Setting]]:
        """Yield the next untried setting for each fault that has one."""
        may_fix_paddle = False
        for primitive in self._primitives:
            if primitive.is_faulty and (untried := [it for it in self._settings_for(primitive) if it not in tried]):
                may_fix_paddle = True
                yield primitive.name, untried[0]
        for name, cell in self._cells.items():
            if not cell.is_faulty or cell.backend is None or cell.faulty_op is None:
                continue
            is_composed = family(cell.backend) == _COMPOSED
            setting = _Setting(_DISABLE, f"{_COMPOSED if is_composed else cell.backend}:{cell.faulty_op}")
            # Fixing Paddle's op comes first, because that keeps composed and helps the rest of a model too.
            if setting not in tried and not (is_composed and may_fix_paddle):
                yield name, setting

    def _settings_for(self, primitive: Primitive) -> Iterator[_Setting]:
        row = ROW_OF[primitive.name]
        if row.is_strided and value_in(self._children, STRIDE_FLAG).lower() not in ("0", "false"):
            yield _Setting(STRIDE_FLAG, "0")
        if variable := black_list_variable(self._device):
            yield _Setting(variable, row.op_of(primitive.name))

    def remeasure(self, settings: Collection[_Setting], targeted: Collection[str]) -> None:
        """Measure again. A crash or a hang is slow, so it is repeated only if a new setting may fix it."""
        children = self._children.with_environment(_variables(self._children, settings))
        paddle_settings = {setting for setting in settings if setting.variable != _DISABLE}
        has_new_paddle_setting = bool(paddle_settings - self._paddle_settings)
        if paddle_settings != self._paddle_settings:
            self._paddle_settings = paddle_settings
            self._audit_again(children, targeted)

        skipped = {
            (cell.op, cell.dtype)
            for name, cell in self._cells.items()
            if cell.status in FATAL and name not in targeted and not has_new_paddle_setting
        }
        cells = [cell for cell in self._cells.values() if cell.status == OK or (cell.op, cell.dtype) not in skipped]
        if cells:
            self._cells |= {_name(cell): cell for cell in self._rerun(children, cells)}

    def _audit_again(self, children: Children, targeted: Collection[str]) -> None:
        """Audit the sound primitives too, because a setting can send them to other kernels."""
        skipped = {ROW_OF[it.name].op for it in self._primitives if it.status in FATAL}
        skipped -= {ROW_OF[name].op for name in targeted if name in ROW_OF}
        kept = [primitive for primitive in self._primitives if ROW_OF[primitive.name].op in skipped]
        self._primitives = in_order([*kept, *audit_primitives(children, self._device, skipped)])
