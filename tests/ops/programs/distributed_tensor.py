"""Check that a distributed tensor takes the composed path."""

import paddle.distributed as dist

import normdispatch as nd
from support.rms_norm import X, Y
from support.tensors import assert_close, tensor

x = dist.shard_tensor(tensor(X), dist.ProcessMesh([0], dim_names=["x"]), [dist.Replicate()])
y = nd.rms_norm(x)
assert y.is_dist()
assert_close(y._local_value(), Y)
assert nd.stats().calls == {("rms_norm", "composed"): 1}
assert "distributed" in dict(nd.explain(nd.rms_norm, x).candidates)["cpu"]
