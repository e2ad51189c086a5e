"""Record how each Config is set up, since Paddle lets most of that be written and not read."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from paddle.base import core

Config = core.AnalysisConfig
_SETTERS = "enable_", "disable_", "set_", "switch_", "delete_", "exp_", "use_optimized_model"


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]  # Those that were given by keyword come last.


_calls: weakref.WeakKeyDictionary[Any, list[Call]] = weakref.WeakKeyDictionary()


def calls_on(config: Any) -> list[Call] | None:
    """It is None for a Config that was made before the recording began."""
    return _calls.get(config)


@functools.cache
def start_recording() -> None:
    construct = Config.__init__

    @functools.wraps(construct)
    def initialise(self: Any, *arguments: Any) -> None:
        construct(self, *arguments)
        earlier = calls_on(arguments[0]) if arguments and isinstance(arguments[0], Config) else []
        if earlier is not None:
            _calls[self] = list(earlier)

    Config.__init__ = initialise
    for name in [it for it in vars(Config) if it.startswith(_SETTERS)]:
        setattr(Config, name, _recording(name, getattr(Config, name)))


def _recording(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def recorded(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        if (calls := calls_on(self)) is not None:
            given = *arguments, *(keywords[it] for it in sorted(keywords, reverse=name == "enable_custom_passes"))
            calls.append(Call(name, tuple(it.copy() if isinstance(it, (list, set)) else it for it in given)))
        return result

    return recorded
