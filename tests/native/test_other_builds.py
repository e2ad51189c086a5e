"""The CPU kernels under the sanitizers, and their NEON build under QEMU, on every shared case."""

import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import normdispatch_cpu
from native.remote import send_plans_to
from normdispatch.ops.attention.cases import Case as AttentionCase
from normdispatch.ops.batch_norm.cases import Case as BatchNormCase
from normdispatch.ops.group_norm.cases import Case as GroupNormCase
from normdispatch.ops.layer_norm.cases import Case as LayerNormCase
from normdispatch.ops.masked_mean.cases import Case as MaskedMeanCase
from normdispatch.ops.rms_norm.cases import Case as RmsNormCase
from normdispatch.testing import check_backend
from normdispatch.testing.run import run_case
from support.builds import BUILDS, COMPILER, compile_once, digest
from support.processes import TESTS

HERE = Path(__file__).parent
SOURCES = TESTS.parent / "backends" / "normdispatch_cpu" / "native"
FLAGS = [
    "-std=c++17",
    "-g1",
    "-O1",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-pthread",
    f"-I{SOURCES}",
    f"-I{TESTS.parent}",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86 = {"baseline": [], "avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
MEMORY = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The compiler, its flags, and what runs the program. The thread sanitizer cannot cope with all address layouts.
KINDS = {
    "memory": (COMPILER, MEMORY, []),
    "threads": (COMPILER, ["-fsanitize=thread"], ["setarch", "-R"]),
    "arm": ("aarch64-linux-gnu-g++", ["-static"], ["qemu-aarch64"]),
}
# Large enough for every worker, for stores past the cache, and for blocks of channels.
LARGE = [
    RmsNormCase("", (900, 4096), {"x": "float32", "weight": "float32"}),
    RmsNormCase("", (600, 4096), dict.fromkeys(("x", "weight", "gate"), "float32")),
    LayerNormCase("", (900, 4096), dict.fromkeys(("x", "weight", "bias"), "float32")),
    *(BatchNormCase("", (4, 167, 80, 80), "float32", channels_last) for channels_last in (False, True)),
    *(MaskedMeanCase("", (1601, 4001), "float32", mask_shape=mask) for mask in ((1, 4001), (1601, 1))),
    # Threads share a group, or take whole ones.
    *(GroupNormCase("", (1, 4, 301, 301), 1, "float32", channels_last, "silu") for channels_last in (False, True)),
    GroupNormCase("", (3, 32, 70, 70), 8, "bfloat16", activation="silu"),
    GroupNormCase("", (3, 160, 83, 80), 32, "float32"),
    # Threads share a key head's rows, whose sums move into float64.
    AttentionCase("", "float32", batch=1, queries=400, keys=2200, heads=3, key_heads=1, dim=64),
]


def build(compiler, flags, instruction_set):
    sets = {"baseline": [], instruction_set: X86.get(instruction_set, [])}
    common = [compiler, *FLAGS, *flags]
    sources = [path for path in sorted(SOURCES.rglob("*.cpp")) if path.name != "module.cpp"]
    kernels = [path for path in sources if path.name == "kernels.cpp"]
    units = [
        [*common, f"-DND_ISA={name}", f"-DND_ISA_{name}", *own, path] for name, own in sets.items() for path in kernels
    ]
    plain = [*common, f"-I{HERE}", '-DND_MODULE_HEADER="remote_module.h"', *(f"-DND_HAS_{name}" for name in sets)]
    units += [[*plain, path] for path in (*sources, HERE / "server.cpp") if path not in kernels]
    folder, headers = BUILDS / "other-builds", [*SOURCES.rglob("*.h"), *HERE.glob("*.h")]

    def compiled(unit):
        return compile_once(folder / f"{digest(unit, [*headers, unit[-1]])}.o", [*unit, "-c"])

    with ThreadPoolExecutor(2) as pool:
        subprocess.run([*common, *pool.map(compiled, units), "-o", folder / "server"], check=True)
    return folder / "server"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the builds are those of an x86-64 host")
@pytest.mark.parametrize(
    ("kind", "instruction_set"), [("arm", "neon"), *(("memory", name) for name in X86), ("threads", "baseline")]
)
def test_every_case(kind, instruction_set, monkeypatch):
    compiler, flags, runner = KINDS[kind]
    for tool in (compiler, *runner[:1]):
        assert shutil.which(tool), f"install {tool}; Debian has qemu-user and g++-aarch64-linux-gnu"
    if kind != "arm" and instruction_set not in normdispatch_cpu.instruction_sets():
        pytest.skip(f"this processor has no {instruction_set}")
    command = [*runner, build(compiler, flags, instruction_set), instruction_set]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        uncalled = send_plans_to(server, monkeypatch)
        assert check_backend("cpu", device="cpu") > 700
        for case in LARGE:
            run_case(case)
        server.stdin.close()
    assert server.returncode == 0  # a sanitizer that found anything sets it
    assert not uncalled
