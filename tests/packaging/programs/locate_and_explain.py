"""Run the pages' examples and make a call. Print where the packages are, and which backend served it."""

import contextlib
import re
import sys
from pathlib import Path

import normdispatch as nd
import normdispatch_cpu
from support.rms_norm import X, Y
from support.tensors import assert_close, tensor

namespace = {}
with contextlib.redirect_stdout(sys.stderr):
    for example in re.findall(r"```python\n(.*?)```", "".join(Path(it).read_text() for it in sys.argv[1:]), re.DOTALL):
        exec(example, namespace)
assert_close(nd.rms_norm(tensor(X)), Y)
print(nd.__file__, normdispatch_cpu.__file__, nd.explain(nd.rms_norm, tensor(X)), sep="\n")
