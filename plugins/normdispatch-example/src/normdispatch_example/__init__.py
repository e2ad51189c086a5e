"""The `example` backend: what it declares to normdispatch."""

from collections.abc import Iterator

import normdispatch as nd

from .rms_norm import RmsNorm, load_library


@nd.hookimpl
def normdispatch_kernels() -> Iterator[nd.Kernel | nd.Unavailable]:
    try:
        rms_norm = RmsNorm(load_library())
    except OSError as error:
        yield nd.Unavailable("example", f"its library does not load ({error}); reinstall it with pip")
        return

    yield nd.Kernel(
        "rms_norm",
        backend="example",
        devices=["cpu"],
        dtypes=["float32"],
        forward=rms_norm.forward,
        backward=rms_norm.backward,
        features=["weight_offset"],  # calls with a bias, a residual and so on go to another backend
        supports=rms_norm.supports,
        tested_on="x86-64 CPUs",
    )
