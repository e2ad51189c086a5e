"""Load the plugin through its hook, which cannot be undone in the process of the tests."""

import warnings

import paddle

import normdispatch as nd
from normdispatch.testing import load_plugin

warnings.simplefilter("error", nd.DispatchWarning)
load_plugin("released.plugin")
print(nd.explain(nd.rms_norm, paddle.ones([2, 4]), paddle.ones([4])))
