"""Native builds for the tests, kept under build/ by a digest of all that goes into them."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

BUILDS = Path(__file__).parents[2] / "build"
COMPILER = os.environ.get("CXX", "c++")


def digest(settings, sources):
    recipe = [*settings, *(path.read_text() for path in sorted(sources))]
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]


def compile_once(target, command, standard_input=""):
    """Built aside, since Paddle loads whatever is in a device's folder. A second process waits for the first."""
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.with_name(f"{target.stem}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=BUILDS) as unfinished:
                built = Path(unfinished) / target.name
                subprocess.run([*command, "-o", built], input=standard_input, text=True, check=True, timeout=300)
                built.replace(target)
    return target
