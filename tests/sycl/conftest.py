import pytest


@pytest.fixture(scope="session", autouse=True)
def quick_compilation(tmp_path_factory):
    """Compiling the GPU geometry for the CPU takes most of these tests' time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SYCL_CACHE_PERSISTENT", "1")  # once for all child processes
        patch.setenv("SYCL_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
        patch.setenv("CL_CONFIG_CPU_VECTORIZER_MODE", "4")  # narrower vectors make less code
        yield
