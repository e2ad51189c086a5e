"""Whole ppdiffusers models: LoRA training over a frozen base, and a UNet."""

import copy

import paddle
import pytest
from paddle import nn
from ppdiffusers import UNet2DConditionModel
from ppdiffusers.models.attention_processor import Attention
from ppdiffusers.models.lora import LoRALinearLayer
from ppdiffusers.models.normalization import RMSNorm

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import random_tensor
from models.language_models import calls_of, gradients

BLOCKS, HEADS, DIM, EPSILON = 2, 2, 8, 1e-6
WIDTH = HEADS * DIM


class PlainRMSNorm(nn.Layer):
    """The stock class has no CPU kernel and returns nothing, so the reference model has the formula instead."""

    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        return x / paddle.sqrt((x * x).mean(-1, keepdim=True) + EPSILON) * self.weight


class NormalisedQueriesAndKeys:
    """A processor in the manner of Flux's, which this release does not have."""

    def __call__(self, attn, hidden_states, **unused):
        query, key, value = (it(hidden_states).reshape([0, 0, HEADS, DIM]) for it in (attn.to_q, attn.to_k, attn.to_v))
        query, key, value = (it.transpose([0, 2, 1, 3]) for it in (attn.norm_q(query), attn.norm_k(key), value))
        attended = paddle.matmul(attn.get_attention_scores(query, key), value)
        return attn.to_out[0](attended.transpose([0, 2, 1, 3]).flatten(2))


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attn = Attention(WIDTH, heads=HEADS, dim_head=DIM, processor=NormalisedQueriesAndKeys())
        self.attn.norm_q, self.attn.norm_k = RMSNorm(DIM, EPSILON), RMSNorm(DIM, EPSILON)
        for seed, norm in enumerate([self.attn.norm_q, self.attn.norm_k]):
            norm.weight.set_value(1 + random_tensor([DIM], seed=seed) / 4)

    def forward(self, x):
        return x + self.attn(self.norm(x))


def transformer_with_lora(targets):
    """These are the library's own LoRA layers. Its `peft` package raises on this Paddle, patched or not."""
    paddle.seed(0)
    model = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    for parameter in model.parameters():
        parameter.stop_gradient = True
    for seed, linear in enumerate(getattr(block.attn, name) for block in model for name in targets):
        linear.set_lora_layer(lora := LoRALinearLayer(WIDTH, WIDTH, rank=4))
        lora.up.weight.set_value(random_tensor([4, WIDTH], seed=seed) / 10)  # At zero, `down` would get no gradient.
    return model


def with_plain_norms(model):
    model = copy.deepcopy(model)
    for block in model:
        block.attn.norm_q, block.attn.norm_k = (
            PlainRMSNorm(it.weight) for it in (block.attn.norm_q, block.attn.norm_k)
        )
    return model


def loss_of(model):
    x = random_tensor([2, 6, WIDTH])
    return nn.functional.mse_loss(model(x), x)


# Without `to_k`, the first block's key norm has neither an input nor a weight that trains.
@pytest.mark.parametrize("targets", [["to_q", "to_k", "to_v"], ["to_q", "to_v"]], ids="+".join)
def test_lora_gradients_through_frozen_norms_match_float64(targets):
    def run(model):
        return {"loss": (loss := loss_of(model)), **gradients(model, loss)}

    model = transformer_with_lora(targets)
    stock = StockRun(with_plain_norms(model), run)
    assert nd.patch(model).skipped == ()
    found = run(model)
    assert len(found) == 1 + 2 * len(targets) * BLOCKS
    stock.assert_matches(found)
    assert calls_of("rms_norm") == 2 * BLOCKS
    assert calls_of("rms_norm", backward=True) == 2 * BLOCKS - ("to_k" not in targets)
    assert not nd.stats().fallbacks


def test_lora_training_lowers_the_loss_and_leaves_the_base():
    model = transformer_with_lora(["to_q", "to_k", "to_v"])
    frozen = [(it, it.tolist()) for it in model.parameters() if it.stop_gradient]
    nd.patch(model)
    optimizer = paddle.optimizer.Adam(0.02, parameters=[it for it in model.parameters() if not it.stop_gradient])
    losses = []
    for _ in range(20):
        (loss := loss_of(model)).backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 2
    assert all(it.tolist() == before for it, before in frozen)
    assert calls_of("rms_norm", backward=True) == 20 * 2 * BLOCKS


def test_a_unet_matches_its_stock_self():
    def run(model):
        latents, text = random_tensor([2, 4, 8, 8]), random_tensor([2, 5, 16], seed=1)
        padding = paddle.to_tensor([[1] * 5, [1, 1, 1, 0, 0]])
        noise = model(latents, paddle.to_tensor([3, 7]), text, encoder_attention_mask=padding).sample
        return {"noise": noise, **gradients(model, (noise * random_tensor(noise.shape, seed=2)).sum())}

    paddle.seed(0)
    model = UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
    )
    stock = StockRun(model, run)
    assert nd.patch(model).skipped == ()
    stock.assert_matches(run(model))
    assert list(map(calls_of, ("group_norm", "layer_norm", "attention"))) == [21, 12, 8]
    assert not nd.stats().fallbacks
