"""The variables that cure a device's faults. Nothing is advised that a child process has not tried."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from normdispatch.diagnostics.audit import ROW_OF, audit_primitives, black_list_variable, in_order, value_in
from normdispatch.diagnostics.children import Children
from normdispatch.diagnostics.findings import FATAL, OK, UNTESTED, Advice, Cell, Primitive
from normdispatch.dispatch.contract import family

Rerun = Callable[[Children, Sequence[Cell]], Sequence[Cell]]

_DISABLE = "NORMDISPATCH_DISABLE"
_STRIDE_FLAG = "FLAGS_use_stride_kernel"
_COMPOSED = "composed"
_MOST_ROUNDS = 5


class _Cure(NamedTuple):
    variable: str
    value: str  # a flag's whole value, or an entry of a list


def find_advice(
    children: Children, device: str, cells: Sequence[Cell], primitives: Sequence[Primitive], rerun: Rerun
) -> Advice | None:
    """None if nothing is faulty. `rerun` measures cells again in other children, and keeps their order."""
    patient = _Patient(children, device, cells, primitives, rerun)
    untreated = tuple(patient.faults())
    if not untreated:
        return None

    faults = dict.fromkeys(untreated)
    tried: dict[_Cure, set[str]] = {}  # with the faults that each was meant for
    for _ in range(_MOST_ROUNDS):  # a cure can uncover the next fault
        proposals = list(patient.proposals(tried))
        if not proposals:
            break
        for name, cure in proposals:
            tried.setdefault(cure, set()).add(name)
        patient.treat(tried, hopeful={name for name, _ in proposals})
        faults |= dict.fromkeys(patient.faults())

    useful = [cure for cure, names in tried.items() if not names.isdisjoint(patient.sound())]
    if not useful:
        return Advice({}, (), untreated)
    if len(useful) < len(tried):
        patient.treat(useful, hopeful=())
    cured = tuple(name for name in faults if name in patient.sound())
    return Advice(_variables(children, useful), cured, tuple(patient.faults()))


def shell_line(advice: Advice) -> str:
    """Empty if nothing helped."""
    assignments = [f"{name}={shlex.quote(value)}" for name, value in advice.variables.items()]
    return " ".join(["export", *assignments]) if assignments else ""


def _variables(children: Children, cures: Collection[_Cure]) -> dict[str, str]:
    """A list keeps the entries that the user gave it."""
    variables: dict[str, str] = {}
    for variable, value in cures:
        earlier = "" if variable == _STRIDE_FLAG else variables.get(variable, value_in(children, variable))
        variables[variable] = ",".join(dict.fromkeys(filter(None, [*earlier.split(","), *value.split(",")])))
    return dict(sorted(variables.items()))


def _name(cell: Cell) -> str:
    return f"{cell.op} {cell.dtype} {cell.phase}"


def _is_faulty(cell: Cell) -> bool:
    return cell.status not in (OK, UNTESTED)


class _Patient:
    """The findings under the latest treatment."""

    def __init__(
        self, children: Children, device: str, cells: Sequence[Cell], primitives: Sequence[Primitive], rerun: Rerun
    ) -> None:
        self._children, self._device, self._rerun = children, device, rerun
        self._cells = {_name(cell): cell for cell in cells if cell.status != OK}
        self._primitives = tuple(primitives)
        self._paddle_cures: set[_Cure] = set()

    def faults(self) -> list[str]:
        names = [primitive.name for primitive in self._primitives if primitive.is_faulty]
        return names + [name for name, cell in self._cells.items() if _is_faulty(cell)]

    def sound(self) -> set[str]:
        names = {primitive.name for primitive in self._primitives if not primitive.is_faulty}
        return names | {name for name, cell in self._cells.items() if cell.status == OK}

    def proposals(self, tried: Collection[_Cure]) -> Iterator[tuple[str, _Cure]]:
        """The next untried cure for each fault that has one."""
        may_mend_paddle = False
        for primitive in self._primitives:
            if primitive.is_faulty and (cures := [it for it in self._cures_for(primitive) if it not in tried]):
                may_mend_paddle = True
                yield primitive.name, cures[0]
        for name, cell in self._cells.items():
            if not _is_faulty(cell) or cell.backend is None or cell.faulty_op is None:
                continue
            is_composed = family(cell.backend) == _COMPOSED
            cure = _Cure(_DISABLE, f"{_COMPOSED if is_composed else cell.backend}:{cell.faulty_op}")
            # Mending Paddle's op comes first: it keeps composed, and helps the rest of a model too.
            if cure not in tried and not (is_composed and may_mend_paddle):
                yield name, cure

    def _cures_for(self, primitive: Primitive) -> Iterator[_Cure]:
        row = ROW_OF[primitive.name]
        if row.is_strided and value_in(self._children, _STRIDE_FLAG).lower() not in ("0", "false"):
            yield _Cure(_STRIDE_FLAG, "0")
        if variable := black_list_variable(self._device):
            yield _Cure(variable, row.op if primitive.name == row.name else row.backward_op)

    def treat(self, cures: Collection[_Cure], hopeful: Collection[str]) -> None:
        """Measure again. A crash or a hang is dear, so it is repeated only if something new may cure it."""
        children = self._children.with_environment(_variables(self._children, cures))
        paddle_cures = {cure for cure in cures if cure.variable != _DISABLE}
        is_paddle_mended = bool(paddle_cures - self._paddle_cures)
        if paddle_cures != self._paddle_cures:
            self._paddle_cures = paddle_cures
            self._audit_again(children, hopeful)

        hopeless = {
            (cell.op, cell.dtype)
            for name, cell in self._cells.items()
            if cell.status in FATAL and name not in hopeful and not is_paddle_mended
        }
        cells = [cell for cell in self._cells.values() if cell.status == OK or (cell.op, cell.dtype) not in hopeless]
        if cells:
            self._cells |= {_name(cell): cell for cell in self._rerun(children, cells)}

    def _audit_again(self, children: Children, hopeful: Collection[str]) -> None:
        """All of them, since a cure sends ops to other kernels."""
        hopeless = {ROW_OF[it.name].op for it in self._primitives if it.status in FATAL}
        hopeless -= {ROW_OF[name].op for name in hopeful if name in ROW_OF}
        kept = [primitive for primitive in self._primitives if ROW_OF[primitive.name].op in hopeless]
        self._primitives = in_order([*kept, *audit_primitives(children, self._device, hopeless)])
