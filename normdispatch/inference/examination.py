"""Find whether a predictor is at fault, and the fewest things to leave out of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from normdispatch.cure_search import find_cure
from normdispatch.errors import describe_exception, is_out_of_memory
from normdispatch.inference.comparison import Outputs, Reference
from normdispatch.inference.files import FilesChangedError
from normdispatch.inference.inputs import Inputs, cut_down, with_noise_if_blank
from normdispatch.inference.model import Model
from normdispatch.inference.remedies import PLAIN, Cure, Remedy


class Verdict(NamedTuple):
    cure: Cure = ()
    fault: str = ""  # It follows "the predictor".


class Examination:
    """Without `inputs`, only building is tried."""

    def __init__(self, model: Model, inputs: Inputs | None) -> None:
        self._model, self._inputs = model, inputs
        self._must_run: list[Inputs] = []
        self._faults: dict[frozenset[Remedy], str | None] = {}
        self.references = [] if inputs is None else self._first_references(cut_down(inputs, model.program.input_shapes))

    def _first_references(self, samples: Iterable[Inputs]) -> list[Reference]:
        """A cut may break a rule of the model's that its shapes do not tell. The plain predictor then raises."""
        for sample in samples:
            runs = list(filter(None, [sample, with_noise_if_blank(sample)])) or [sample]
            for tried in [runs, [sample]][: len(runs)]:
                if not isinstance(results := self._attempt(PLAIN, tried), str):
                    dtypes = self._model.narrow_dtypes
                    return [Reference(*it, self._plain_results, dtypes) for it in zip(tried, results, strict=True)]
        return []

    def _plain_results(self, runs: list[Inputs]) -> list[Outputs]:
        return [] if isinstance(results := self._attempt(PLAIN, runs), str) else results

    def _attempt(self, cure: Cure, runs: list[Inputs]) -> list[Outputs] | str:
        try:
            return self._model.trial(cure, runs)
        except FilesChangedError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"raises {describe_exception(error)}"

    def _fault(self, cure: Iterable[Remedy]) -> str | None:
        if (key := frozenset(cure)) not in self._faults:
            results = self._attempt(tuple(key), [*(it.inputs for it in self.references), *self._must_run])
            differences = () if isinstance(results, str) else map(Reference.difference, self.references, results)
            self._faults[key] = results if isinstance(results, str) else next(filter(None, differences), None)
        return self._faults[key]

    def of_results(self, earlier: Verdict, outputs: Outputs) -> Verdict:
        """Judge a predictor that has given these outputs for the inputs."""
        is_uncut = len(self.references) == 1 and self.references[0].inputs is self._inputs
        is_uncut &= not self._model.is_random  # All trials draw the same numbers, but the user's run drew others.
        fault = self.references[0].difference(outputs) if is_uncut else self._fault(earlier.cure)
        return earlier if fault is None else self._cured(earlier, fault)

    @property
    def plain_fault(self) -> str | None:
        return self._faults.get(frozenset(PLAIN))

    def of_error(self, earlier: Verdict, error: Exception) -> Verdict | None:
        """Return None if the plain predictor raises too, for then the model or the inputs are at fault.

        The cure stays as it was if a new predictor does not raise.
        """
        if not self.references or self._fault(earlier.cure) is None:
            self._must_run, self._faults = [] if self._inputs is None else [self._inputs], {}
            if self._fault(PLAIN):
                return None
        return self._cured(earlier, f"raises {describe_exception(error)}") if self._fault(earlier.cure) else earlier

    def _cured(self, earlier: Verdict, fault: str) -> Verdict:
        """What cured an earlier fault stays, since these inputs may not show that one."""
        remedies = self._model.remedies
        stages = iter(filter(None, [remedies.suspects(fault), *remedies.stages]))
        self._faults[frozenset(earlier.cure)] = fault
        self._faults[frozenset(PLAIN)] = None

        def suffices(some: list[Remedy]) -> bool:
            return self._fault([*earlier.cure, *some]) is None

        def propose(tried: list[Remedy]) -> list[Remedy]:
            return [] if suffices(tried) else next(stages, [])

        found = find_cure(propose, suffices)
        cure = tuple(dict.fromkeys([*earlier.cure, *found])) if suffices(found) else PLAIN
        return Verdict(cure, earlier.fault or fault)
