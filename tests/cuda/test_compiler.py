"""The kernels under the real NVRTC, which needs no card."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from normdispatch_cuda import catalogue, compiler
from normdispatch_cuda.launch import CudaError, Kernel

# `make test-all` has an environment for each release. NVRTC 13 no longer knows sm_70.
ARCHITECTURES = {12: [70, 80], 13: [90]}[compiler.version()[0]]


def local_memory(kernel, dtype, architecture):
    """The bytes of stack, of spill stores and of spill loads, for each function."""
    compiled = compiler.compile_kernel(kernel, dtype, architecture, ("--ptxas-options=-v",))
    assert compiled.image.startswith(b"\x7fELF")
    assert not re.search(r"\.cuh?\(\d+\): warning", compiled.log), compiled.log
    return {int(size) for size in re.findall(r"(\d+) bytes (?:stack frame|spill)", compiled.log)}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_without_a_spill_or_a_stack_frame(architecture):
    with ThreadPoolExecutor(2) as pool:  # NVRTC releases the GIL
        sizes = {
            catalogue.entry_name(*instance): pool.submit(local_memory, *instance, architecture)
            for instance in catalogue.INSTANCES
        }
    assert {name: size.result() for name, size in sizes.items()} == {name: {0} for name in sizes}


def test_a_card_newer_than_nvrtc_gets_ptx_with_128_bit_loads_and_stores():
    ptx = compiler.compile_kernel(catalogue.NORMALISE, "bfloat16", 990).image
    assert ptx.endswith(b"\0")
    for text in (f".target sm_{max(compiler.architectures())}", "ld.global.nc.v4", "st.global.v4"):
        assert text.encode() in ptx


def test_a_card_older_than_nvrtc_is_named():
    with pytest.raises(CudaError, match="cannot compile for sm_30"):
        compiler.compile_kernel(catalogue.SUM_PARTS, "float32", 30)


def test_a_failure_carries_the_log():
    with pytest.raises(CudaError, match=r'(?s)absent_any did not compile for sm_80.*"absent" is undefined'):
        compiler.compile_kernel(Kernel("sums.cu", "absent", "SumParts", is_per_dtype=False), "float32", 80)
