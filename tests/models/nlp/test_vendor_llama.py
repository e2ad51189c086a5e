from pathlib import Path

from support.processes import run_python
from support.vendors import install_stand_ins

PROGRAMS = Path(__file__).with_name("programs")


def test_a_patched_llama_on_npu_matches_the_cpu_through_the_vendors_kernel(tmp_path):
    run_python(
        PROGRAMS / "llama_on_vendor_kernels.py", FLAGS_use_stride_kernel="0", **install_stand_ins(tmp_path, ["npu"])
    )
