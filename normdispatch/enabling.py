"""`nd.enable`: guard Paddle's own kernels and its predictors, in the whole process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import paddle

from normdispatch._paddle.symbols import IS_KNOWN_RELEASE
from normdispatch.dispatch.settings import settings
from normdispatch.errors import KernelError
from normdispatch.inference.predictor import guard_predictors
from normdispatch.table.entries import table
from normdispatch.verify.notices import warn_once

_lock = threading.RLock()
_in_force: list[Enabled] = []


class Enabled:
    """What `enable` has done. `reason` says why Paddle's kernels are not guarded, and is None if they are or were."""

    def __init__(self, switches: Sequence[Callable[[bool], None]] = (), reason: str | None = None) -> None:
        self._switches, self.reason = switches, reason

    def undo(self) -> None:
        """Make Paddle behave as stock again, unless `enable` was in force before the call that returned this."""
        with _lock:
            if self in _in_force:
                _in_force.clear()
                for switch in self._switches:
                    switch(False)

    def __enter__(self) -> Enabled:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"Enabled(reason={self.reason!r})"


def enable() -> Enabled:
    """Check Paddle's own kernels and predictors, fall back from the faulty ones, and supply the missing kernels.

    It holds for the whole process. Call it before any predictor or static program is built. A second call changes
    nothing. Use the result in a `with` block, or call its `undo()`, to get stock Paddle back.
    """
    with _lock:
        if _in_force:
            return Enabled(reason=_in_force[0].reason)
        if not IS_KNOWN_RELEASE:
            reason = f"it knows Paddle 3.0 to 3.3, and this is {paddle.__version__}"
            _complain(f"nd.enable has changed nothing, because {reason}")
            return Enabled(reason=reason)
        if isinstance(kernels := table(), str):
            _complain(f"nd.enable guards only predictors, because {kernels}")
            done = Enabled([guard_predictors], kernels)
        else:
            kernels.configure(settings())
            done = Enabled([kernels.set_enabled, guard_predictors])
        for switch in done._switches:
            switch(True)
        _in_force.append(done)
        return done


def _complain(message: str) -> None:
    if settings().strict:
        raise KernelError(message)
    warn_once(message, message)
