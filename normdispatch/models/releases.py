"""Tell whether the installed release of a library is one that its tables were written for."""

import sys

from normdispatch.models import paddleformers, paddlenlp, ppdiffusers
from normdispatch.nn.class_swap import LayerClass

RELEASES = {
    "paddlenlp": paddlenlp.RELEASES,
    "paddleformers": paddleformers.RELEASES,
    "ppdiffusers": ppdiffusers.RELEASES,
}


def unnamed_release(cls: LayerClass) -> str | None:
    """Return the end of a reason to skip, unless the library of `cls` is in a release that its tables name."""
    library = cls.__module__.partition(".")[0]
    if library not in RELEASES:
        return None
    version = getattr(sys.modules.get(library), "__version__", "of an unknown release")
    # PaddleNLP 2.8.1 calls itself "2.8.1.post". A build from source has a date after that, and is another release.
    if str(version).removesuffix(".post") in RELEASES[library]:
        return None
    return f"its row is for {library} {' and '.join(RELEASES[library])}, not {version}"
