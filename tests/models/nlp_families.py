"""Small random models of the PaddleNLP families whose attention is patched."""

import paddle
from paddlenlp import transformers
from paddlenlp.transformers import moe_gate, moe_layer
from paddlenlp.transformers.mixtral import modeling as mixtral

from models.language_models import SIZES
from models.proxy import Proxy


def _where_with_column_indices(condition, *choices):
    return paddle.where(condition, *choices) if choices else paddle.nonzero(condition).split(condition.ndim, axis=1)


# These expert routers raise on Paddle 3.3, patched or not. Lend them the older results that they were written for.
mixtral.paddle = Proxy(paddle, where=_where_with_column_indices)
moe_gate.paddle = Proxy(paddle, cumsum=lambda x, axis: paddle.cumsum(x, axis).astype(x.dtype))
# Paddle sends a gradient of True back through the boolean dispatch mask. The router's softmax cancels it, but leaves
# rounding noise of a thousandth in the gradients, which would hide a fault of that size.
moe_layer.paddle = Proxy(paddle, cast=lambda x, dtype: paddle.cast(x.detach() if x.dtype == paddle.bool else x, dtype))

_EXTRA_SIZES = {
    "Gemma": {"head_dim": 16},
    "Llama": {},
    "Mistral": {},
    "Mixtral": {"num_local_experts": 2},
    "Qwen2": {},
    "Qwen2Moe": {
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
}
FAMILIES = list(_EXTRA_SIZES)


def small_model(family, **options):
    paddle.seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | _EXTRA_SIZES[family] | {"use_cache": False} | options)
    return getattr(transformers, f"{family}ForCausalLM")(config)
