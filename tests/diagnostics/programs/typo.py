"""A plugin with one sound kernel, and one that misspells a feature."""

import normdispatch as nd
from support.kernels import forward


@nd.hookimpl
def normdispatch_kernels():
    for features in ([], ["biass"]):
        yield nd.Kernel("rms_norm", backend="typo", devices="cpu", dtypes="float64", forward=forward, features=features)
