"""Write the source of a random layer: attention's steps, with other things that users do between and after them."""

import random

HEADER = """
import functools
import paddle
from paddle import nn
from paddle.nn import functional as F


def halve(tensor):
    tensor.scale_(0.5)


def unless_given(tensor, given):
    if given is not None:
        return given
    return tensor


class Bank(nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", paddle.sin(paddle.arange(120, dtype="float32") ** 2).reshape([2, 3, 5, 4]))

    def forward(self, x):
        self.keys.set_value(x.detach() * 0.5)


class Scratch(nn.Layer):
    def forward(self, tensor):
        tensor[..., :1] = 0.25
        return tensor


class Layer(nn.Layer):
    def __init__(self, sublayers):
        super().__init__()
        self.register_buffer("memory", paddle.cos(paddle.arange(168, dtype="float32") ** 2).reshape([2, 3, 7, 4]))
        self.linear, self.softmax, self.drop = nn.Linear(4, 4), nn.Softmax(), nn.Dropout(0.0)
        self.bank = Bank() if "bank" in sublayers else None
        self.scratch, self.log, self.kept = Scratch(), [], None
        if "hook" in sublayers:
            self.softmax.register_forward_post_hook(lambda layer, inputs, y: self.log.append(y.detach().clone()))

    @property
    def spoiled(self):
        halve(self.memory)
        return 1.0

    def note(self, grad):
        self.log.append(grad.clone())
        return grad * 2

    def forward(self, q, k, v, mask, flag):
        extra, mask = None, mask * 1
"""
# Each is a choice of statements. The later ones of a tuple are the rarer.
STEPS = [
    ("k = k * 1", "k = self.linear(k)", "k = self.memory[:, :, :5]", "k = self.bank.keys", "k = k.detach() * 1"),
    ("v = v * 1", "v = self.linear(v)", "v = k", "v = v.transpose([0, 2, 1, 3]).contiguous().transpose([0, 2, 1, 3])"),
    ("q = q * 1", "q = q.detach()"),
    (
        "s = paddle.matmul(q, k, transpose_y=True)",
        "s = q @ k.transpose([0, 1, 3, 2])",
        # After a write to its first operand, the stock einsum gives a wrong gradient without a word.
        "s = paddle.einsum('bhqd,bhkd->bhqk', q * 1, k)",
        "s = paddle.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose([0, 2, 1])).reshape([2, 3, 5, 5])",
    ),
    ("s = s * 0.5", "s /= 2", "s = s.scale(0.5)", "s = s * self.spoiled", "pass"),
    ("s = s + mask", "s += mask", "s = mask + s if flag else s", "s = paddle.add(s, mask)", "pass"),
    ("w = F.softmax(s)", "w = self.softmax(s)", "w = F.softmax(s.astype('float32'), axis=-1)"),
    ("pass", "w = self.drop(w)", "w = w.astype(v.dtype)", "w = F.dropout(w, 0.5, training=False)"),
    ("y = w @ v", "y = paddle.matmul(w, v)", "y = paddle.bmm(w.reshape([6, 5, 5]), v.flatten(0, 1)).reshape(v.shape)"),
    ("y = y.transpose([0, 2, 1, 3])", "pass"),
    ("y = y.reshape([2, y.shape[1], -1])", "y = y.flatten(2)", "pass"),
]
# In these, X stands for a tensor that exists at that point.
OTHERS = [
    "X.scale_(0.5)",
    "X[..., :1] = 0",
    "halve(X)",
    "functools.partial(halve, X)()",
    "[halve(it) for it in [X]]",
    "self.scratch(X)",
    "view = X[:1]; view.scale_(0.5)",
    "flat = X.reshape([-1]); flat.scale_(0.5)",
    "with paddle.no_grad(): X.scale_(0.5)",
    "with paddle.no_grad(): X = X * 2",
    "if flag: X = X * 2",
    "if not flag: halve(X)",
    "for _ in range(2): X = X * 0.9",
    "X.stop_gradient = True",
    "X = X.detach()",
    "if not X.stop_gradient: X.register_hook(self.note)",
    "self.kept = X",
    "self.log.append(X)",
    "extra = X",
    "extra = X if flag else None",
    "alias = X; extra = alias.sum()",
    "self.log.append(paddle.to_tensor([*X.shape, X.ndim, X.stop_gradient, X.is_contiguous()]))",
    "X = unless_given(X, None)",
    "extra = unless_given(X, None)",
    "mask = unless_given(X, mask)",
    "self.bank(q)",
    "self.memory[:, :, :5] = q.detach()",
    "self.linear(q)",
]
ENDINGS = (
    *(f"return y, {it}" for it in ("extra", "w", "w if flag else None", "s", "None")),
    "results = [y]\n        results.append(w)\n        return tuple(results)",
    "results = (y,)\n        results += (s,)\n        return results",
    "results = [y]\n        alias = results\n        results.append(w)\n        return tuple(alias)",
)
PARENT = """

class Parent(nn.Layer):
    def __init__(self, sublayers):
        super().__init__()
        self.inner = Layer(sublayers)

    def forward(self, q, k, v, mask, flag):
        {}
"""
PARENTS = (
    "return self.inner(q, k, v, mask, flag)",
    "y, w = self.inner(q, k, v, mask, flag); return (y, w) if flag else (y, None)",
    "y, _ = self.inner(q, k, v, mask, flag); return F.relu_(y), None",
    "results = self.inner(q, k, v, mask, flag); return results[0], None if flag else results[1]",
    "y = self.inner(q, k, v, mask, flag)\n        if type(y) is tuple: y = y[0]\n        return y, None",
)


def source(seed):
    """Return the source of a module, and the argument that its class `Parent` takes."""
    generator = random.Random(seed)
    lines, names = [], ["mask"]
    rate = generator.choice([0.0, 0.08, 0.15, 0.25])
    for choices in STEPS:
        lines.append(generator.choices(choices, [1 / (1 + index) for index in range(len(choices))])[0])
        names += [lines[-1][0]] * (lines[-1][1] == " ")
        while len(names) > 4 and generator.random() < rate:
            lines.append(generator.choice(OTHERS).replace("X", generator.choice(names)))
    lines.append(generator.choice(ENDINGS))
    body = "".join(f"        {line}\n" for line in lines)
    if "bank.keys" in body:  # Paddle's releases differ in whether backward sees a later set_value through a view.
        body = body.replace(STEPS[3][1], STEPS[3][0])
    sublayers = ["bank"] * ("bank" in body) + ["hook"] * (generator.random() < 0.1)
    return HEADER + body + PARENT.format(generator.choice(PARENTS)), sublayers
