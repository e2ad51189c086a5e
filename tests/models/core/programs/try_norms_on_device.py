import paddle

import normdispatch as nd
from models.core.imitation import FORMULA, llama_norm

# This class makes a tensor from nothing, which must land on the CPU too.
model = paddle.nn.LayerList([llama_norm(f"paddle.ones([1]) * {FORMULA}")(), llama_norm(f"2 * {FORMULA}")()])
with paddle.amp.auto_cast(level="O2", use_promote=False):
    patch = nd.patch(model)
assert [record.name for record in patch.patched] == ["0"], patch
assert "gave other values" in patch.skipped[0].reason, patch
assert paddle.get_device() == "acme:0"
assert model[0].weight.place.is_custom_place()
assert paddle.ones([1]).place.is_custom_place()
