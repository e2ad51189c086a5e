"""Attention as users spell it. Each layer takes query, key and value as [batch, heads, sequence, dim], and a mask."""

import functools
import math

import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional as F


class Operators(nn.Layer):
    def forward(self, q, k, v, mask):
        scores = q @ k.transpose([0, 1, 3, 2]) / math.sqrt(q.shape[-1])
        scores += mask
        return F.softmax(scores) @ v


class Methods(nn.Layer):
    def forward(self, q, k, v, mask):
        scores = q.matmul(k, transpose_y=True).scale(0.3).add(mask)
        return F.softmax(scores.astype("float32"), axis=3).astype(v.dtype).matmul(v)


class Einsum(nn.Layer):
    def forward(self, q, k, v, mask):
        q, k = q.transpose([0, 2, 1, 3]), k.transpose([0, 2, 1, 3])
        weights = F.softmax(0.3 * paddle.einsum("bqhd,bkhd->bhqk", q, k) + mask)
        return paddle.einsum("bhqk, bhkd -> bqhd", weights, v)


class RankThree(nn.Layer):
    def __init__(self):
        super().__init__()
        self.normalise, self.drop = nn.Softmax(), nn.Dropout(0.0)

    def forward(self, q, k, v, mask):
        batch, heads, queries, _ = q.shape
        q, k, v = (it.flatten(0, 1) for it in (q, k, v))
        scores = paddle.bmm(q, k.transpose([0, 2, 1])).reshape([batch, heads, queries, -1]) + mask
        return paddle.bmm(self.drop(self.normalise(scores.reshape([batch * heads, queries, -1]))), v)


class Windows(nn.Layer):
    """As in Swin, the second mask is added at rank five."""

    def forward(self, q, k, v, mask):
        scores = paddle.matmul(q, k, transpose_y=True) + mask[0, 0]
        shape = scores.shape
        scores = (scores.reshape([1, *shape]) + mask.unsqueeze(0)).reshape(shape) * 0.5
        return paddle.matmul(F.softmax(scores), v)


class NestedHelper(nn.Layer):
    def forward(self, q, k, v, mask):
        def merged(output):
            return output.transpose([0, 2, 1, 3]).flatten(2)

        return merged(paddle.matmul(F.softmax(paddle.matmul(q, k, transpose_y=True) + mask), v))


class OneKeyHead(nn.Layer):
    def forward(self, q, k, v, mask):
        return paddle.matmul(F.softmax(mask + paddle.matmul(q, k[:, :1], transpose_y=True)), v[:, :1])


def _masked(scores, mask, **unused):
    return scores if mask is None else scores + mask


class Helpers(nn.Layer):
    def __attend(self, scores, v):
        weights = F.softmax(scores)
        return weights @ v, weights

    @staticmethod
    def _scores(q, k):
        return paddle.matmul(q, k, transpose_y=True)

    def forward(self, q, k, v, mask):
        results = self.__attend(_masked(Helpers._scores(q, k), mask, more=1), v)
        return results[0]


class Subclass(Operators):
    def forward(self, q, k, v, mask):
        return 2 * super().forward(q, k, v, mask=mask)


class Recomputed(Operators):
    def forward(self, q, k, v, mask):
        return recompute(super().forward, q, k, v, mask)


class Functional(nn.Layer):
    def forward(self, q, k, v, mask):
        q, k, v = (it.transpose([0, 2, 1, 3]) for it in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


class WritesOutput(Operators):
    def forward(self, q, k, v, mask):
        output = super().forward(q, k, v, mask)
        assert output.is_contiguous()
        return output.scale_(2)


class WritesMergedOutput(nn.Layer):
    def forward(self, q, k, v, mask):
        output = F.softmax(paddle.matmul(q, k, transpose_y=True)) @ v
        merged = output.transpose([0, 2, 1, 3]).flatten(2)
        merged[:, -2:] = 0
        return F.relu_(merged)


class ReusesMask(Operators):
    def forward(self, q, k, v, mask):
        mask = mask.detach().clone()
        output = super().forward(q, k, v, mask).transpose([0, 2, 1, 3])
        mask.zero_()
        return output


class Registered(nn.Layer):
    def __init_subclass__(cls, name):
        cls.registered_as = name


class WithSubclassHook(Registered, Operators, name="attention"):
    pass


FUSED = [WritesOutput, WritesMergedOutput, ReusesMask, WithSubclassHook, NestedHelper]
FUSED += [Operators, Methods, Einsum, RankThree, Windows, OneKeyHead, Helpers, Subclass, Recomputed]


class Selects(nn.Layer):
    def forward(self, q, k, v, mask):
        scores = paddle.matmul(q, k, transpose_y=True)
        return F.softmax(paddle.where((mask < -1).expand_as(scores), paddle.full_like(scores, -1e4), scores)) @ v


class OverQueries(nn.Layer):
    def forward(self, q, k, v, mask):
        return F.softmax(paddle.matmul(q, k, transpose_y=True), axis=-2) @ v


class ScalesWeights(nn.Layer):
    def forward(self, q, k, v, mask):
        return (F.softmax(paddle.matmul(q, k, transpose_y=True)) * 2 + 1) @ v


class WritesScores(nn.Layer):
    def forward(self, q, k, v, mask):
        scores = paddle.matmul(q, k, transpose_y=True) * 0.5
        doubled = scores * 2
        scores[:, :, 0] = 0
        return F.softmax(scores + doubled) @ v


class WritesMask(nn.Layer):
    def forward(self, q, k, v, mask):
        mask = mask.detach().clone()
        scores = paddle.matmul(q, k, transpose_y=True) + mask
        mask.zero_()
        return F.softmax(scores) @ v


class FrozenScores(nn.Layer):
    def forward(self, q, k, v, mask):
        with paddle.no_grad():
            scores = paddle.matmul(q, k, transpose_y=True)
        return F.softmax(scores + mask) @ v


class Collects(nn.Layer):
    def forward(self, q, k, v, mask):
        found, scores = [], paddle.matmul(q, k, transpose_y=True)
        found.append(scores)
        self.kept = {"scores": [scores]}
        return paddle.tanh(sum(found) + self.kept["scores"][0] + (lambda: scores)()) @ v


class Linear(nn.Layer):
    def forward(self, q, k, v, mask):
        return q @ paddle.matmul(k, v, transpose_x=True)


def _clear(tensor):
    tensor.zero_()


class WritesInHelper(nn.Layer):
    def forward(self, q, k, v, mask):
        mask = mask.detach().clone()
        scores = paddle.matmul(q, k, transpose_y=True) + mask
        _clear(mask)
        return F.softmax(scores) @ v


class WritesInPartial(nn.Layer):
    def forward(self, q, k, v, mask):
        mask = mask.detach().clone()
        scores = paddle.matmul(q, k, transpose_y=True) + mask
        functools.partial(_clear, mask)()
        return F.softmax(scores) @ v


class Bank(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", paddle.arange(168, dtype="float32").sin().reshape([2, 3, 7, 4]))

    def forward(self, x):
        self.memory.set_value(x.detach())


class SublayerWritesKeys(nn.Layer):
    def __init__(self):
        super().__init__()
        self.bank = Bank()

    def forward(self, q, k, v, mask):
        scores = paddle.matmul(q, self.bank.memory, transpose_y=True)
        self.bank(k)
        return F.softmax(scores) @ self.bank.memory


class HooksWeights(nn.Layer):
    def forward(self, q, k, v, mask):
        weights = F.softmax(paddle.matmul(q, k, transpose_y=True))
        output = weights @ v
        weights.register_hook(lambda grad: grad * 2)
        return output


class ReadsScores(nn.Layer):
    def forward(self, q, k, v, mask):
        scores = paddle.matmul(q, k, transpose_y=True)
        weights = F.softmax(scores + mask)
        return scores.square().mean() + weights @ v


class ManySteps(nn.Layer):
    def forward(self, q, k, v, mask):
        scores = paddle.matmul(q, k, transpose_y=True)
        for _ in range(500):
            scores = scores * -1
        return F.softmax(scores) @ v


GUARDED = [WritesInHelper, WritesInPartial, SublayerWritesKeys, HooksWeights, ReadsScores, ManySteps]
GUARDED += [Selects, OverQueries, ScalesWeights, WritesScores, WritesMask, FrozenScores, Collects, Linear]


class ReturnsWeights(nn.Layer):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.dropout = dropout

    def forward(self, q, k, v, mask):
        weights = F.dropout(F.softmax(paddle.matmul(q, k, transpose_y=True) + mask), self.dropout)
        return weights @ v, weights


class DropsWeights(nn.Layer):
    def __init__(self):
        super().__init__()
        self.attention = ReturnsWeights()

    def forward(self, q, k, v, mask, output_attentions=False):
        output, weights = self.attention(q, k, v, mask)
        return (output, weights) if output_attentions else (output,)


class Projection(nn.Layer):
    def __init__(self):
        super().__init__()
        self.matrix = self.create_parameter([4, 4])

    def forward(self, x):
        return x @ self.matrix
