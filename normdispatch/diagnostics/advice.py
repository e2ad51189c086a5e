"""The report's advice. Nothing is advised that a child process has not tried."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

from normdispatch.cure_search import find_cure
from normdispatch.diagnostics.audit import ROW_OF, audit_primitives, in_order
from normdispatch.diagnostics.cure import DISABLE, Kernels, Remedy, variables_for
from normdispatch.diagnostics.findings import Advice, Cell, Primitive
from normdispatch.diagnostics.workers import Workers
from normdispatch.dispatch.contract import COMPOSED, family
from normdispatch.errors import CURE_FOR_VIEWS, STRIDE_FLAG
from normdispatch.testing.findings import FATAL, OK

# It measures cells again in other workers.
Rerun = Callable[[Workers, Sequence[Cell]], Sequence[Cell]]


class Adviser:
    """It holds the cells and primitives of a device, as measured under the latest remedies."""

    def __init__(self, workers: Workers, device: str, kernels: Kernels, rerun: Rerun) -> None:
        self._workers, self._device, self._rerun = workers, device, rerun
        listings = (Remedy(str(kernels.variable), tuple(kernels.entries([it]))) for it in kernels.movable)
        self._listing_of = {name: listing for listing in listings for name in listing.entries}
        self._has_strides = workers.value_of(STRIDE_FLAG).lower() not in ("0", "false")
        self._applied: list[Remedy] = []
        self._targets: dict[Remedy, set[str]] = {}  # Each has the faults that it was meant to fix.

    def advise(self, cells: Sequence[Cell], primitives: Sequence[Primitive]) -> Advice | None:
        """Return None if nothing is faulty."""
        self._cells, self._primitives = {it.name: it for it in cells if it.status != OK}, tuple(primitives)
        original = self._faults()
        self._seen = dict.fromkeys(original)
        if not original:
            return None
        strided = any(it.is_faulty and self._is_strided(it) for it in primitives)
        caveats = (CURE_FOR_VIEWS,) if strided else ()
        if not (cure := find_cure(self._propose, lambda some: self._helpful() <= set(some))):
            return Advice({}, (), original, caveats)
        self._measure(cure)
        cured = tuple(name for name in self._seen if name in self._passing())
        return Advice(variables_for(cure, self._workers.value_of), cured, self._faults(), caveats)

    def _faults(self) -> tuple[str, ...]:
        findings: list[Primitive | Cell] = [*self._primitives, *self._cells.values()]
        return tuple(it.name for it in findings if it.is_faulty)

    def _passing(self) -> set[str]:
        names = {primitive.name for primitive in self._primitives if not primitive.is_faulty}
        return names | {name for name, cell in self._cells.items() if cell.status == OK}

    def _helpful(self) -> set[Remedy]:
        """A fault has its own remedy here, so halving needs no further run."""
        return {remedy for remedy, names in self._targets.items() if not names.isdisjoint(self._passing())}

    def _is_strided(self, primitive: Primitive) -> bool:
        """Paddle chooses a strided kernel before it reads the black list."""
        return self._has_strides and ROW_OF[primitive.name].is_strided

    def _propose(self, tried: list[Remedy]) -> Iterator[Remedy]:
        self._measure(tried)
        proposals = [
            (it.name, self._listing_of[op])
            for it in self._primitives
            for op in ROW_OF[it.name].op_of(it.name).split(",")
            if it.is_faulty and not self._is_strided(it) and op in self._listing_of
        ]
        # Fixing Paddle's op comes first, because that keeps composed and helps the rest of a model too.
        may_fix_paddle = any(remedy not in tried for _, remedy in proposals)
        for name, cell in self._cells.items():
            if cell.is_faulty and cell.backend and cell.faulty_op:
                is_composed = family(cell.backend) == COMPOSED
                entry = f"{COMPOSED if is_composed else cell.backend}:{cell.faulty_op}"
                proposals += [] if is_composed and may_fix_paddle else [(name, Remedy(DISABLE, (entry,)))]
        for name, remedy in proposals:
            if remedy not in tried:
                self._targets.setdefault(remedy, set()).add(name)
                yield remedy

    def _measure(self, remedies: list[Remedy]) -> None:
        """A crash or a hang is slow, so it is repeated only if a new remedy may fix it."""
        before, now, self._applied = set(self._applied), set(remedies), remedies
        workers = self._workers.with_environment(variables_for(remedies, self._workers.value_of))
        targeted = {name for remedy in now - before for name in self._targets[remedy]}
        if any(it.variable != DISABLE for it in now ^ before):
            self._audit_again(workers, targeted)
        has_new_listing = any(it.variable != DISABLE for it in now - before)
        fatal = (it for it in self._cells.values() if it.status in FATAL and it.name not in targeted)
        skipped = set() if has_new_listing else {(it.op, it.dtype) for it in fatal}
        cells = [it for it in self._cells.values() if it.status == OK or (it.op, it.dtype) not in skipped]
        if cells and now != before:
            self._cells |= {it.name: it for it in self._rerun(workers, cells)}
        self._seen |= dict.fromkeys(self._faults())

    def _audit_again(self, workers: Workers, targeted: Collection[str]) -> None:
        """Audit the sound primitives too, because a remedy can send them to other kernels."""
        skipped = {ROW_OF[it.name].op for it in self._primitives if it.status in FATAL}
        skipped -= {ROW_OF[name].op for name in targeted if name in ROW_OF}
        kept = [primitive for primitive in self._primitives if ROW_OF[primitive.name].op in skipped]
        self._primitives = in_order([*kept, *audit_primitives(workers, self._device, skipped)])
