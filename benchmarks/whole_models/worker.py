"""What the two sides of the benchmark share: the sizes of the work, and a loop that times it on request."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, PROMPT_TOKENS, NEW_TOKENS = 512, 32, 32
IMAGES = 1, 3, 224, 224

Work = Callable[[], object]


def token_ids(count: int) -> list[list[int]]:
    return [[1000 + 37 * it % 9000 for it in range(count)]]


def serve(works: Mapping[str, Callable[[], Work]], use_threads: Callable[[int], object]) -> None:
    """Each line of input is a number of threads, and is answered with the seconds that one run takes on them."""
    answers, sys.stdout = sys.stdout, sys.stderr
    work = works[sys.argv[1]]()
    for line in sys.stdin:
        use_threads(int(line))
        start = time.perf_counter()
        work()
        print("seconds", time.perf_counter() - start, file=answers, flush=True)
