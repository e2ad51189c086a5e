"""Building the kernels' own sources for the CPU, behind a stand-in libcuda.so.1."""

import re
import subprocess
from pathlib import Path

from normdispatch_cuda import catalogue
from normdispatch_cuda.launch import Kernel
from support.builds import BUILDS, COMPILER, compile_once, digest

SHIM = Path(__file__).parent / "shim"
KERNELS = Path(catalogue.__file__).parent / "kernels"

PLANTED = {
    name: Kernel("planted.cu", name, "Planted", is_per_dtype=False)
    for name in re.findall(r"DEVICE void (\w+)", (SHIM / "planted.cu").read_text())
}

_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]
# The sanitizer does not know the fibers' stacks, so `bounds-strict` guards the arrays there.
_SANITIZERS = [
    "-fsanitize=address,alignment,bounds-strict,signed-integer-overflow,shift,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
    "--param=asan-stack=0",
    "-g1",
]


def _library_source():
    """The sanitizer puts red zones round a template's shared memory only in an unnamed namespace."""
    instances = [*catalogue.INSTANCES, *((kernel, "float32") for kernel in PLANTED.values())]
    includes = "".join(f'#include "{source}"\n' for source in sorted({kernel.source for kernel, _ in instances}))
    entries = "".join(catalogue.entry_source(*instance) for instance in instances)
    named = [(catalogue.entry_name(kernel, dtype), kernel.parameters) for kernel, dtype in instances]
    rows = "".join(
        f'{{"{name}", sizeof({struct}), [](const void* p) {{ {name}(*static_cast<const {struct}*>(p)); }}}},\n'
        for name, struct in named
    )
    return (
        f'#include "device.h"\nnamespace {{\n{includes}}}\n{entries}'
        f"constexpr shim::Kernel kKernels[] = {{\n{rows}{{}}}};\n"
        'extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];\n'
        'extern "C" const shim::Library shim_library = {kKernels, kMostThreads, __bss_start, _end};\n'
    )


def build_shim():
    """The folder to name in LD_LIBRARY_PATH."""
    source, flags = _library_source(), [*_FLAGS, *_SANITIZERS]
    version = subprocess.check_output([COMPILER, "--version"])
    folder = BUILDS / "cuda" / digest([version, flags, source], [*SHIM.iterdir(), *KERNELS.iterdir()])
    driver = [*_FLAGS, SHIM / "driver.cpp", SHIM / "blocks.cpp", "-Wl,-soname,libcuda.so.1", "-pthread", "-ldl"]
    kernels = [*flags, f"-I{SHIM}", f"-I{KERNELS}", "-xc++", "-", f"-L{folder}", "-l:libcuda.so.1"]
    compile_once(folder / "libcuda.so.1", [COMPILER, *driver])
    compile_once(folder / "libkernels.so", [COMPILER, *kernels], source)
    return folder


def shim_environment():
    # The sanitizer is not preloaded: it need only watch the cards' memory, and NumPy is far slower on its allocator.
    options = "verify_asan_link_order=0:detect_leaks=0:redzone=256:malloc_context_size=0:quarantine_size_mb=16"
    return {"LD_LIBRARY_PATH": str(build_shim()), "ASAN_OPTIONS": options}
