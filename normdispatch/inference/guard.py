"""What is known of one model and Config. A predictor shares it with its clones."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from normdispatch.dispatch.settings import DEVICE, settings
from normdispatch.errors import KernelError, describe_exception, is_out_of_memory, printable
from normdispatch.inference import verdicts
from normdispatch.inference.comparison import Outputs
from normdispatch.inference.examination import Examination, Verdict
from normdispatch.inference.inputs import MOST_VALUES, Inputs
from normdispatch.inference.model import Model
from normdispatch.inference.remedies import ONEDNN
from normdispatch.verify import statistics
from normdispatch.verify.notices import warn_once
from normdispatch.verify.terms import FORWARD, PREDICTOR

# A server may be sent bad inputs without end, and each examination builds a predictor.
_MOST_FRUITLESS_EXAMINATIONS = 8

# The doctor adds one, which gets the model's name and the verdict of each predictor that is cured.
listeners: list[Callable[[str, Verdict], None]] = []


class Guard:
    """`spares` has one of Paddle's predictors for each holder that lacks one under the cure of `verdict`.

    The two change together, under `lock`.
    """

    def __init__(self, model: Model) -> None:
        self.lock = threading.RLock()
        self._model, self._path = model, verdicts.path_for(model)
        self._name = printable(model.files.name)
        self._errors_of_the_user: set[str] = set()
        self.holders: weakref.WeakSet[Any] = weakref.WeakSet()  # These are the user's objects.
        self._inconclusive_checks = 0
        self._has_been_renewed = False
        recalled = self._path and verdicts.recall(self._path, model)
        self.is_settled = bool(recalled)
        self.verdict = Verdict(*recalled or ())
        self._refuse_if_strict(self.verdict)
        try:
            self.spares = model.build(self.verdict.cure)
        except Exception as error:
            self.is_settled = False
            if not self.recover(error, lambda: None):
                raise
        if self.is_settled:
            self._settle()

    def clone(self, stock: Any, *stream: Any) -> Any:
        with self._model.building(self.verdict.cure):
            return stock.clone(*stream)

    def judge(self, inputs: Callable[[], Inputs], outputs: Callable[[], Outputs]) -> None:
        """Compare a first run with the plain predictor's. If that could show no fault, the next run is compared too."""
        try:
            examination = Examination(self._model, inputs())
            if not examination.references:
                raise ValueError(f"no plain predictor runs on its inputs, or a part of at most {MOST_VALUES:,} values")
            verdict = examination.of_results(self.verdict, outputs())
            if verdict is self.verdict and not any(it.is_conclusive for it in examination.references):
                self._inconclusive_checks += 1
                if self._inconclusive_checks < _MOST_FRUITLESS_EXAMINATIONS:
                    return
                raise ValueError("its outputs are empty, or change their shapes with the least change of its inputs")
        except Exception as error:
            reason = error if type(error) is ValueError else describe_exception(error)
            warn_once((self._name, "unchecked"), f"the predictor of {self._name} is not checked: {printable(reason)}.")
            self._path = None
        else:
            self._adopt(verdict)
        self._settle(remember=True)

    def recover(self, error: Exception, inputs: Callable[[], Inputs | None]) -> bool:
        """Return whether there are now spares that do not raise this."""
        text, known = describe_exception(error), self._errors_of_the_user
        if is_out_of_memory(error) or text in known or (self.is_settled and len(known) >= _MOST_FRUITLESS_EXAMINATIONS):
            return False
        try:
            examination = Examination(self._model, inputs())
            verdict = examination.of_error(self.verdict, error)
        except Exception:  # The user's own error says more than one from reading inputs that were never given.
            return False
        if verdict is not None and verdict.cure == self.verdict.cure:
            verdict = self._after_an_error_that_does_not_repeat(text)
        if verdict is None:
            # A bad input may also have met a fault of the predictor's, which a good one will meet again.
            if self.is_settled or examination.plain_fault == f"raises {text}":
                known.add(text)
            return False
        self._adopt(verdict)
        if any(it.is_conclusive for it in examination.references):
            self._settle(remember=True)
        return True

    def _after_an_error_that_does_not_repeat(self, text: str) -> Verdict | None:
        """It came from what earlier runs left behind. A new predictor may do, and else oneDNN's caches must go."""
        cure, fault = self.verdict
        if not self._has_been_renewed:
            self._has_been_renewed = True
            return Verdict(cure, fault)
        return None if ONEDNN in cure else Verdict((*cure, ONEDNN), fault or f"raises {text}")

    def _refuse_if_strict(self, verdict: Verdict) -> None:
        if verdict.cure and settings().strict:
            raise KernelError(f"the predictor of {self._name} {verdict.fault}. {self._advice(verdict, 'It is right')}")

    def _adopt(self, verdict: Verdict) -> None:
        if verdict is not self.verdict:
            self._refuse_if_strict(verdict)
            self.spares, self.verdict = self._model.build(verdict.cure, max(len(self.holders), 1)), verdict

    def _settle(self, remember: bool = False) -> None:
        self.is_settled = True
        if remember and self._path:
            verdicts.remember(self._path, *self.verdict)
        self._model.files.release()
        if self.verdict.cure:
            reason = f"{self.verdict.fault}. {self._advice(self.verdict, 'It now runs')}"
            statistics.count_fallback(f"{PREDICTOR} of {self._name}", DEVICE, FORWARD, "cured", reason)
            for listener in listeners:
                listener(self._name, self.verdict)
            warn_once((self._name, self.verdict.cure), f"the predictor of {self._name} {reason}")

    def _advice(self, verdict: Verdict, opening: str) -> str:
        source = self._model.remedies.as_source(verdict.cure)
        advice = f"{opening} without {' and '.join(map(printable, verdict.cure))}."
        return f"{advice} These calls do the same: {source}" if source else advice
