"""AMP's level O2 casts a Linear layer to float16, and leaves our batch norm layers in float32."""

import paddle

import normdispatch as nd

converted = nd.nn.convert_sync_batchnorm(paddle.nn.BatchNorm1D(2))
model = paddle.nn.Sequential(nd.nn.BatchNorm(2), nd.nn.SyncBatchNorm(2), converted)
witness = paddle.nn.Linear(2, 2)
paddle.amp.decorate([model, witness], level="O2")
with paddle.amp.auto_cast(level="O2"):
    y = model(paddle.randn([4, 2]).astype("float16"))
y.backward()
assert witness.weight.dtype == y.dtype == paddle.float16
assert {p.dtype for p in model.parameters()} == {model[0].weight.grad.dtype} == {paddle.float32}
