"""One model of each common kind, with random weights, and a padded batch for it.

The tests use the `TINY` sizes, and the benchmark those of real models. PaddleNLP is imported only by the models that
need it.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import paddle
from paddle import nn


@dataclasses.dataclass(frozen=True)
class Sizes:
    width: int
    heads: int
    layers: int
    vocabulary: int
    batch: int
    length: int
    image: int


TINY = Sizes(width=32, heads=4, layers=2, vocabulary=64, batch=3, length=10, image=48)


@dataclasses.dataclass(frozen=True)
class Member:
    """`run(model, sizes)` gives the output. `generates` says which side a prompt is padded on, if the model decodes."""

    build: Callable
    run: Callable
    ops: frozenset
    generates: str | None = None
    needs_paddlenlp: bool = True


def token_ids(sizes):
    return paddle.to_tensor(np.random.default_rng(0).integers(3, sizes.vocabulary, [sizes.batch, sizes.length]))


def padding(sizes, side="right"):
    keep = np.arange(sizes.length) < sizes.length - 2 * np.arange(sizes.batch)[:, None]
    return paddle.to_tensor((keep if side == "right" else keep[:, ::-1]).astype("int64"))


def values(*shape, seed=0):
    return paddle.to_tensor(np.random.default_rng(seed).standard_normal(shape, np.float32)).astype("float32")


def _paddlenlp(model, config, **options):
    """Each option is a value, or a function of the sizes."""

    def build(sizes, **more):
        from paddlenlp import transformers

        given = {name: it(sizes) if callable(it) else it for name, it in options.items()}
        return getattr(transformers, model)(getattr(transformers, config)(**given | more))

    return build


def _size(name, factor=1):
    return lambda sizes: getattr(sizes, name) * factor


def _head_width(sizes):
    return sizes.width // sizes.heads


_WIDTH, _HEADS, _LAYERS, _INNER = _size("width"), _size("heads"), _size("layers"), _size("width", 4)
_VOCABULARY = {"vocab_size": _size("vocabulary"), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_STACK = {
    "hidden_size": _WIDTH,
    "num_attention_heads": _HEADS,
    "num_hidden_layers": _LAYERS,
    "intermediate_size": _INNER,
}
_TEXT = _STACK | _VOCABULARY | {"max_position_embeddings": _size("length", 2)}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# Where so few positions barely rotate, the gradient of a key's bias cancels to rounding noise.
_GROUPED = _TEXT | {"num_key_value_heads": lambda sizes: sizes.heads // 2, "rope_theta": 10.0}


def _first(result):
    return result if isinstance(result, paddle.Tensor) else result[0]


def _encode(model, sizes):
    return _first(model(token_ids(sizes), attention_mask=padding(sizes)))


def _decode(model, sizes):
    """A padded position sees no key, and what it gives depends on how its masked scores round."""
    keep = padding(sizes, "left")
    logits = _first(model(token_ids(sizes), attention_mask=keep, use_cache=False))
    return logits * keep.unsqueeze(-1).astype(logits.dtype)


def _translate(model, sizes):
    ids = token_ids(sizes)
    return _first(model(ids, attention_mask=padding(sizes), decoder_input_ids=ids.flip(1), use_cache=False))


def _see(model, sizes):
    return _first(model(values(sizes.batch, 3, sizes.image, sizes.image)))


def _transformer(sizes):
    return nn.Transformer(sizes.width, sizes.heads, sizes.layers, sizes.layers, 4 * sizes.width, dropout=0.0)


def _transform(model, sizes):
    source, target = (values(sizes.batch, sizes.length, sizes.width, seed=seed) for seed in (0, 1))
    keep = padding(sizes).astype("bool")[:, None, None, :]
    causal = paddle.to_tensor(np.tri(sizes.length, dtype=bool))
    return model(source, target, keep, causal, keep)


def _resnet(sizes):
    model = paddle.vision.models.resnet18(num_classes=sizes.vocabulary)
    if sizes is TINY:
        # Among so many values, rounding moves some across a kink, and then two sound runs have different gradients.
        model.maxpool = nn.AvgPool2D(3, 2, 1)
        for layer in model.sublayers(include_self=True):
            if hasattr(layer, "relu"):
                layer.relu = nn.Silu()
    return model


def _convolutions(sizes):
    width = sizes.width
    return nn.Sequential(
        nn.Conv2D(3, width, 3, stride=2, bias_attr=False),
        nn.GroupNorm(sizes.heads, width),
        nn.Silu(),
        nn.Conv2D(width, width, 3, stride=2, bias_attr=False),
        nn.InstanceNorm2D(width),
    )


_RMS, _LAYER = frozenset({"attention", "rms_norm"}), frozenset({"attention", "layer_norm"})

ZOO = {
    "Llama": Member(_paddlenlp("LlamaForCausalLM", "LlamaConfig", **_GROUPED), _decode, _RMS, "left"),
    "Qwen2": Member(_paddlenlp("Qwen2ForCausalLM", "Qwen2Config", **_GROUPED), _decode, _RMS, "left"),
    "BERT": Member(_paddlenlp("BertModel", "BertConfig", **_TEXT, **_NO_DROPOUT), _encode, _LAYER),
    "ERNIE": Member(_paddlenlp("ErnieModel", "ErnieConfig", **_TEXT, **_NO_DROPOUT), _encode, _LAYER),
    "GPT": Member(_paddlenlp("GPTForCausalLM", "GPTConfig", **_TEXT, **_NO_DROPOUT), _decode, _LAYER, "left"),
    "Bloom": Member(
        _paddlenlp(
            "BloomForCausalLM",
            "BloomConfig",
            **_VOCABULARY,
            hidden_size=_WIDTH,
            n_head=_HEADS,
            n_layer=_LAYERS,
            hidden_dropout=0.0,
            attention_dropout=0.0,
        ),
        _decode,
        _LAYER,
        "left",
    ),
    "OPT": Member(
        _paddlenlp("OPTForCausalLM", "OPTConfig", **_TEXT, **_NO_DROPOUT, word_embed_proj_dim=_WIDTH),
        _decode,
        _LAYER,
        "left",
    ),
    "ChatGLMv2": Member(
        _paddlenlp(
            "ChatGLMv2ForCausalLM",
            "ChatGLMv2Config",
            num_hidden_layers=_LAYERS,
            **_VOCABULARY,
            hidden_size=_WIDTH,
            ffn_hidden_size=_INNER,
            kv_channels=_head_width,
            num_attention_heads=_HEADS,
            max_sequence_length=_size("length", 2),
            dtype="float32",
        ),
        _decode,
        _RMS,
        "left",
    ),
    "T5": Member(
        _paddlenlp(
            "T5ForConditionalGeneration",
            "T5Config",
            **_VOCABULARY,
            d_model=_WIDTH,
            d_kv=_head_width,
            d_ff=_INNER,
            num_layers=_LAYERS,
            num_heads=_HEADS,
            dropout_rate=0.0,
            decoder_start_token_id=0,
        ),
        _translate,
        _RMS,
        "right",
    ),
    "BART": Member(
        _paddlenlp(
            "BartForConditionalGeneration",
            "BartConfig",
            **_VOCABULARY,
            **{
                f"{half}_{name}": size
                for half in ("encoder", "decoder")
                for name, size in {"layers": _LAYERS, "attention_heads": _HEADS, "ffn_dim": _INNER}.items()
            },
            d_model=_WIDTH,
            max_position_embeddings=_size("length", 2),
            dropout=0.0,
            attention_dropout=0.0,
            activation_dropout=0.0,
        ),
        _translate,
        _LAYER,
        "right",
    ),
    "CLIP vision": Member(
        _paddlenlp("CLIPVisionModel", "CLIPVisionConfig", **_STACK, image_size=_size("image"), patch_size=16),
        _see,
        _LAYER,
    ),
    "Transformer": Member(_transformer, _transform, _LAYER, needs_paddlenlp=False),
    "ResNet-18": Member(_resnet, _see, frozenset({"batch_norm.training"}), needs_paddlenlp=False),
    "GroupNorm net": Member(_convolutions, _see, frozenset({"group_norm"}), needs_paddlenlp=False),
}


def build(name, sizes=TINY, **options):
    paddle.seed(0)
    model = ZOO[name].build(sizes, **options)
    # With the libraries' own small weights, attention is nearly uniform, and a wrong score would barely show.
    rng = np.random.default_rng(1)
    for layer in model.sublayers():
        if isinstance(layer, nn.Linear):
            inputs, _ = shape = layer.weight.shape
            layer.weight.set_value(rng.standard_normal(shape, np.float32) * inputs**-0.5)
    return model


@functools.cache
def _weights(shape):
    return np.random.default_rng(2).standard_normal(shape, np.float32)


def loss_of(output):
    """A plain sum would have no gradient after a norm."""
    return (output * paddle.to_tensor(_weights(tuple(output.shape)), place=output.place).astype(output.dtype)).sum()


def output_and_gradients(name, model, sizes=TINY):
    model.clear_gradients(set_to_zero=False)
    output = ZOO[name].run(model, sizes)
    loss_of(output).backward()
    # A layer's gradients are judged together, because that of a key's bias is zero but for rounding.
    results = {"output": output}
    for key, layer in model.named_sublayers(include_self=True):
        if found := [it.grad.numpy().ravel() for it in layer.parameters(False) if it.grad is not None]:
            results[f"the gradients of {key}"] = paddle.to_tensor(np.concatenate(found), place="cpu")
    return results


def generate(name, model, sizes=TINY):
    """Five greedy tokens for each padded prompt, with a cache."""
    model.eval()
    mask = padding(sizes, ZOO[name].generates)
    options = {"decode_strategy": "greedy_search", "max_new_tokens": 5, "min_new_tokens": 5, "use_cache": True}
    return model.generate(token_ids(sizes), attention_mask=mask, **options)[0].numpy()
