"""Finding the NVRTC that goes with Paddle's CUDA, among stand-ins that are laid out as NVIDIA's wheels are."""

import json
import subprocess

import pytest

from normdispatch_cuda import releases
from support.builds import COMPILER
from support.processes import TESTS, run_python

# Its minor version is 99 if it can open its builtins by name, as the real one must.
STAND_IN = """
#include <dlfcn.h>
extern "C" int nvrtcVersion(int* major, int* minor) {
    return *major = MAJOR, *minor = dlopen(BUILTINS, RTLD_NOW) ? 99 : 0, 0;
}
"""
WHEELS = [(11, "cuda_nvrtc", "11.2", "11.8"), (12, "cuda_nvrtc", "12", "12.6"), (13, "cu13", "13", "13.0")]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("site")
    for major, package, suffix, builtins_suffix in WHEELS:
        folder, builtins = root / "nvidia" / package / "lib", f"libnvrtc-builtins.so.{builtins_suffix}"
        folder.mkdir(parents=True, exist_ok=True)
        for name in (f"libnvrtc.so.{suffix}", builtins):
            flags = ["-shared", "-fPIC", f"-DMAJOR={major}", f'-DBUILTINS="{builtins}"', f"-Wl,-soname,{name}"]
            command = [COMPILER, *flags, "-xc++", "-", "-ldl", "-o", folder / name]
            subprocess.run(command, input=STAND_IN, text=True, check=True)
    return root


@pytest.mark.parametrize(("cuda", "major"), [("11.8", 12), ("12.6", 12), ("13.0", 13)])
def test_the_bindings_get_the_nvrtc_for_paddles_cuda_with_its_builtins(cuda, major, site):
    source = f"""
        from normdispatch_cuda import compiler, releases
        releases.preload(releases.release_for({cuda!r})), print(*compiler.version())
    """
    assert run_python(source, path=[site]).stdout.split() == [str(major), "99"]


@pytest.mark.parametrize("release", [releases.CUDA_12, releases.CUDA_13], ids=["cuda12", "cuda13"])
def test_the_advice_installs_what_the_extra_does(release):
    extra = f"cuda{release.major} = {json.dumps(release.requirements)}"
    assert extra in (TESTS.parent / "pyproject.toml").read_text().splitlines()
