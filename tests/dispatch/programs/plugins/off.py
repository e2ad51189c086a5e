"""A plugin that says why it is unavailable."""

import normdispatch as nd


@nd.hookimpl
def normdispatch_kernels():
    yield nd.Unavailable("off", "no driver")
