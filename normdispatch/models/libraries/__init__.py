"""What is known of each library, as rows by module and class name, so that none need be imported."""

import functools
import sys
from dataclasses import replace

from normdispatch.models.libraries import paddle, paddleformers, paddlenlp, ppdiffusers
from normdispatch.models.libraries.library import Row
from normdispatch.models.substitution import Substitution
from normdispatch.nn.class_swap import LayerClass

LIBRARIES = {it.name: it for it in (paddle.LIBRARY, paddlenlp.LIBRARY, paddleformers.LIBRARY, ppdiffusers.LIBRARY)}
ROWS = {name: row for it in LIBRARIES.values() for name, row in it.rows.items()}


def row_of(cls: LayerClass) -> Row | None:
    return ROWS.get(f"{cls.__module__}.{cls.__qualname__}")


def functions_for(cls: LayerClass) -> tuple[Substitution, ...]:
    """Any layer may call a library's functions. A correction of one of Paddle's is only for that library's layers."""
    named = frozenset(name for name in LIBRARIES if not unnamed_release(name))
    return _functions(cls.__module__.partition(".")[0], named)


@functools.cache
def _functions(package: str, named: frozenset[str]) -> tuple[Substitution, ...]:
    return tuple(
        replace(it, is_known=lambda stock: True) if name in named else it
        for name, library in LIBRARIES.items()
        for it in library.functions
        if name in (package, it.callee.partition(".")[0]) and (name in named or not it.corrects)
    )


def unnamed_release(module: str) -> str:
    """Return the end of a reason to skip, unless the module's library is in a release that its rows name."""
    name = module.partition(".")[0]
    releases = LIBRARIES[name].releases if name in LIBRARIES else ()
    version = getattr(sys.modules.get(name), "__version__", "of an unknown release")
    # PaddleNLP 2.8.1 calls itself "2.8.1.post". A build from source has a date after that, and is another release.
    if not releases or str(version).removesuffix(".post") in releases:
        return ""
    return f"its row is for {name} {' and '.join(releases)}, not {version}"
