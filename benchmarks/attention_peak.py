"""The most float32 operations per second that this machine does, measured with a loop of multiply-adds."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The sums are independent, and enough to keep every unit busy. The result is the number of operations.
_SOURCE = """
#if defined(__AVX512F__)
enum { bytes = 64, count = 24 };
#elif defined(__AVX__)
enum { bytes = 32, count = 12 };
#elif defined(__aarch64__)
enum { bytes = 16, count = 24 };
#else
enum { bytes = 16, count = 12 };
#endif
typedef float Vector __attribute__((vector_size(bytes)));
volatile float unknown = 0.5f;

long multiply_add(long steps) {
    Vector sums[count], factor = (Vector){0} + unknown, total = {0};
    _Pragma("GCC unroll 24") for (int i = 0; i < count; ++i) sums[i] = factor * unknown;
    for (long step = 0; step < steps; ++step) {
        _Pragma("GCC unroll 24") for (int i = 0; i < count; ++i) sums[i] = sums[i] * factor + factor;
    }
    _Pragma("GCC unroll 24") for (int i = 0; i < count; ++i) total += sums[i];
    volatile Vector kept = total;
    return steps * count * 2 * (bytes / 4);
}
"""
_STEPS, _TRIALS = 4_000_000, 15


@functools.cache
def _loop() -> Callable[[int], int]:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "peak.so")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-xc", "-", "-o", str(library)]
        subprocess.run([os.environ.get("CC", "cc"), *flags], input=_SOURCE, text=True, check=True)
        loop = ctypes.CDLL(str(library)).multiply_add
    loop.argtypes, loop.restype = [ctypes.c_long], ctypes.c_long
    return loop


def peak_gflops(threads: int) -> float:
    loop, best = _loop(), 0.0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIALS):
            start = time.perf_counter()
            operations = sum(pool.map(loop, [_STEPS] * threads))
            best = max(best, operations / (time.perf_counter() - start) / 1e9)
    return best
