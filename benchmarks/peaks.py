"""The most that this machine does in a second: float32 operations, and bytes read from memory."""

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

import paddle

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

// Several streams keep more requests in flight than one.
long read_all(const Vector* values, long size) {
    enum { streams = 8 };
    const long length = size / bytes / streams;
    Vector sums[streams] = {0};
    for (long i = 0; i < length; ++i) {
        _Pragma("GCC unroll 8") for (int j = 0; j < streams; ++j) sums[j] += values[j * length + i];
    }
    _Pragma("GCC unroll 8") for (int j = 1; j < streams; ++j) sums[0] += sums[j];
    volatile Vector kept = sums[0];
    return size;
}
"""
_STEPS, _TRIALS, _BYTES_READ = 4_000_000, 15, 512 << 20


@functools.cache
def _loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "peak.so")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-xc", "-", "-o", str(library)]
        subprocess.run([os.environ.get("CC", "cc"), *flags], input=_SOURCE, text=True, check=True)
        loops = ctypes.CDLL(str(library))
    loops.multiply_add.argtypes, loops.multiply_add.restype = [ctypes.c_long], ctypes.c_long
    loops.read_all.argtypes, loops.read_all.restype = [ctypes.c_void_p, ctypes.c_long], ctypes.c_long
    return loops


def _best_billions(work: Callable[[int], int], threads: int) -> float:
    best = 0.0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIALS):
            start = time.perf_counter()
            done = sum(pool.map(work, range(threads)))
            best = max(best, done / (time.perf_counter() - start) / 1e9)
    return best


def peak_gflops(threads: int) -> float:
    loop = _loops().multiply_add
    return _best_billions(lambda _: loop(_STEPS), threads)


def peak_gigabytes_read(threads: int) -> float:
    """The memory is Paddle's, as a model's weights are, and so has small pages."""
    loop, values = _loops().read_all, paddle.ones([_BYTES_READ // 4 + 16])
    first, share = -(-values.data_ptr() // 64) * 64, _BYTES_READ // threads // 64 * 64
    return _best_billions(lambda index: loop(first + index * share, share), threads)
