"""Make a call, and print where the packages are and which backend served it."""

import normdispatch as nd
import normdispatch_cpu
from support.rms_norm import X, Y
from support.tensors import assert_close, tensor

assert_close(nd.rms_norm(tensor(X)), Y)
print(nd.__file__, normdispatch_cpu.__file__, nd.explain(nd.rms_norm, tensor(X)), sep="\n")
