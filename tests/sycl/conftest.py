import os
import tempfile


def pytest_configure(config):
    """Compiling the GPU geometry for the CPU takes most of these tests' time."""
    if "SYCL_CACHE_DIR" not in os.environ:  # A child process inherits it, so that each kernel is compiled once.
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["SYCL_CACHE_DIR"] = cache.name
    os.environ["SYCL_CACHE_PERSISTENT"] = "1"
    os.environ["CL_CONFIG_CPU_VECTORIZER_MODE"] = "4"  # Narrower vectors make less code.
