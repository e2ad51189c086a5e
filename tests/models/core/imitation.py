"""A class that has the full name of PaddleNLP's LlamaRMSNorm, and any arithmetic."""

from types import SimpleNamespace

import paddle

from models.comparing import WIDTH

FORMULA = "normalised(x, self.variance_epsilon) * self.weight"
SOURCE = """
class LlamaRMSNorm(paddle.nn.Layer):
    def __init__(self, **config):
        super().__init__()
        self.config = SimpleNamespace(use_fused_rms_norm=False, **config)
        self.weight = self.create_parameter([{width}], default_initializer=paddle.nn.initializer.Constant(1.0))
        self.variance_epsilon = 1e-6

    def forward(self, {arguments}):
        return {formula}
"""


def normalised(x, epsilon):
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon)


def llama_norm(formula=FORMULA, arguments="x", **names):
    names |= {"paddle": paddle, "SimpleNamespace": SimpleNamespace, "normalised": normalised}
    names["__name__"] = "paddlenlp.transformers.llama.modeling"
    exec(SOURCE.format(width=WIDTH, arguments=arguments, formula=formula), names)
    return names["LlamaRMSNorm"]
