"""Run PaddleOCR's command line as it is, with oneDNN off, and under `normdispatch run`. The weights are random."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from random_models import command, prepare

WAYS = {
    "paddleocr ocr ...": ([], []),
    "paddleocr ocr ... --enable_mkldnn False": ([], ["--enable_mkldnn=False"]),
    "normdispatch run -m paddleocr ocr ...": (["-m", "normdispatch", "run"], []),
}


class Outcome(NamedTuple):
    lines: list[tuple[str, list[list[int]]]] | None  # Each is a text and its box. It is None if the command failed.
    messages: list[str]
    seconds: float


def read_page(folder: Path, way: str) -> Outcome:
    before, after = WAYS[way]
    results, start = Path(tempfile.mkdtemp(dir=folder)), time.perf_counter()
    # Saving the results also draws them, for which PaddleX would download a font.
    variables = os.environ | {"PADDLE_PDX_LOCAL_FONT_FILE_PATH": str(folder / "font.ttf")}
    words = [sys.executable, *before, *command(folder, results), *after]
    ended = subprocess.run(words, env=variables, cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if ended.returncode:
        return Outcome(None, re.findall(r"(?m)^\w*Error: .*", ended.stderr)[-1:] or [ended.stderr], seconds)
    found = json.loads((results / "page_res.json").read_text())
    lines = list(zip(found["rec_texts"], found["rec_polys"], strict=True))
    return Outcome(lines, re.findall(r"DispatchWarning: (.*)", ended.stderr), seconds)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NORMDISPATCH_CACHE_DIR"] = scratch
        prepare(folder := Path(scratch))
        outcomes = []
        for way in [*WAYS, [*WAYS][-1]]:
            outcomes.append(outcome := read_page(folder, way))
            ending = "failed" if outcome.lines is None else f"read {len(outcome.lines)} lines"
            print(f"\n$ {way}", *outcome.messages, f"It {ending} in {outcome.seconds:.1f} s.", sep="\n")
    if outcomes[1].lines is None or any(it.lines != outcomes[1].lines for it in outcomes[2:]):
        raise SystemExit("The results under normdispatch differ from those with oneDNN off.")
    print("\nUnder normdispatch it reads what it reads with oneDNN off. The second start remembered the cure.")


if __name__ == "__main__":
    main()
