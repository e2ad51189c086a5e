"""A user's own layer classes, which the pickles of 0.2.0 name."""

import paddle
from paddle import nn
from paddle.nn import functional as F
from paddle.nn.functional.flash_attention import flash_attention, flashmask_attention

import normdispatch as nd
from released.user_layers import WIDTH, normalised


class _Norm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.gain, self.shift, self.eps = self.create_parameter([WIDTH]), self.create_parameter([WIDTH]), 0.01


class RMSNormOnce(_Norm):
    def forward(self, x):
        return (normalised(x, 0.25) * (1 + self.gain) + self.shift).astype(x.dtype)


class RMSNormToInput(_Norm):
    def forward(self, x):
        return normalised(x, self.eps).astype(x.dtype) * self.gain + self.shift


class RMSNormToWeight(_Norm):
    def forward(self, x):
        return normalised(x, self.eps).astype(self.gain.dtype) * self.gain + self.shift


class WeightlessRMSNorm(nn.Layer):
    def forward(self, x):
        return normalised(x, 0.25)


def standardised(x, epsilon):
    return normalised(x - x.mean(-1, keepdim=True), epsilon)


class LayerNormOnce(_Norm):
    def forward(self, x):
        return (standardised(x, 0.25) * (1 + self.gain) + self.shift).astype(x.dtype)


class LayerNormToInput(_Norm):
    def forward(self, x):
        return standardised(x, self.eps).astype(x.dtype) * self.gain + self.shift


class LayerNormToWeight(_Norm):
    def forward(self, x):
        return standardised(x, self.eps).astype(self.gain.dtype) * self.gain + self.shift


class DoubledRegisteredNorm(LayerNormToInput):
    def forward(self, x):
        return 2 * super().forward(x)


class DoubledLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


class DoubledBatchNorm(nd.nn.BatchNorm):
    def forward(self, x):
        return 2 * super().forward(x)


# The layers below take query, key and value as [batch, heads, sequence, dim], and a mask.
class Operators(nn.Layer):
    def forward(self, q, k, v, mask):
        return F.softmax(q @ k.transpose([0, 1, 3, 2]) / 2 + mask) @ v


class Matmul(nn.Layer):
    def forward(self, q, k, v, mask):
        scores = paddle.matmul(q, k, transpose_y=True).scale(0.3).add(mask)
        return F.softmax(scores.astype("float32"), axis=3).astype(v.dtype).matmul(v)


class Einsum(nn.Layer):
    def forward(self, q, k, v, mask):
        weights = F.softmax(0.3 * paddle.einsum("bhqd,bhkd->bhqk", q, k) + mask)
        return paddle.einsum("bhqk,bhkd->bhqd", weights, v)


class Bmm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.normalise, self.drop = nn.Softmax(), nn.Dropout(0.0)

    def forward(self, q, k, v, mask):
        q, k, v = (it.flatten(0, 1) for it in (q, k, v))
        return paddle.bmm(self.drop(self.normalise(paddle.bmm(q, k.transpose([0, 2, 1])) + mask[0])), v)


def _attend(scores, v):
    return F.softmax(scores) @ v


class Helpers(nn.Layer):
    def _scores(self, q, k):
        return paddle.matmul(q, k, transpose_y=True)

    def forward(self, q, k, v, mask):
        return _attend(self._scores(q, k) + mask, v)


class CallsSuper(Operators):
    def forward(self, q, k, v, mask):
        return 2 * super().forward(q, k, v, mask)


class Inherits(Operators):
    pass


class ScaledDotProduct(nn.Layer):
    def forward(self, q, k, v, mask):
        return F.scaled_dot_product_attention(*(it.transpose([0, 2, 1, 3]) for it in (q, k, v)), attn_mask=mask)


class Flash(nn.Layer):
    def forward(self, q, k, v, mask):
        return flash_attention(*(it.transpose([0, 2, 1, 3]) for it in (q, k, v)), causal=True)[0]


class FlashMask(nn.Layer):
    def forward(self, q, k, v, mask):
        ends = paddle.to_tensor([1, 3, 3], "int32").reshape([1, 1, 3, 1])
        return flashmask_attention(*(it.transpose([0, 2, 1, 3]) for it in (q, k, v)), ends, causal=True)


class OverQueries(nn.Layer):
    def forward(self, q, k, v, mask):
        return F.softmax(paddle.matmul(q, k, transpose_y=True) + mask, axis=-2) @ v


class WithoutSoftmax(nn.Layer):
    def forward(self, q, k, v, mask):
        return q @ paddle.matmul(k, v, transpose_x=True)


class HooksWeights(nn.Layer):
    def forward(self, q, k, v, mask):
        weights = F.softmax(paddle.matmul(q, k, transpose_y=True) + mask)
        if not weights.stop_gradient:
            weights.register_hook(lambda grad: 2 * grad)
        return weights @ v


class ReturnsWeights(nn.Layer):
    def forward(self, q, k, v, mask):
        weights = F.softmax(paddle.matmul(q, k, transpose_y=True) + mask)
        return weights @ v, weights


class DropsWeights(nn.Layer):
    def __init__(self):
        super().__init__()
        self.attention = ReturnsWeights()

    def forward(self, q, k, v, mask, output_attentions=False):
        output, weights = self.attention(q, k, v, mask)
        return (output, weights) if output_attentions else (output,)
