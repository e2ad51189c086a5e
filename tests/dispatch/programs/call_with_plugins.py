"""Print, as JSON, the backends that served two calls, the warnings, and each backend's reason."""

import json
import warnings

import paddle

import normdispatch as nd

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for rows in (1, 2):
        arguments = paddle.ones([rows, 2]), paddle.ones([2])
        nd.rms_norm(*arguments)
warned = [str(w.message) for w in caught if w.category is nd.DispatchWarning]
served = [backend for _, backend in nd.stats().calls]
print(json.dumps([served, warned, dict(nd.explain(nd.rms_norm, *arguments).candidates)]))
