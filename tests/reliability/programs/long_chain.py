"""Build an unbroken chain of calls and free it."""

import sys

import normdispatch as nd
from support.tensors import normal, tensor

WEIGHT = tensor([1, 1], trainable=True)
LINKS = {
    "norms": lambda x: nd.rms_norm(x, WEIGHT),
    "norms_without_weights": nd.rms_norm,
    "attentions": lambda x: nd.attention(x, x, x),
}

name, length = sys.argv[1], int(sys.argv[2])
x = tensor(normal(1, 2, 2, 2), trainable=True)
for _ in range(length):
    x = LINKS[name.removesuffix("_with_backward")](x)
if name.endswith("_with_backward"):
    x.backward()
del x
