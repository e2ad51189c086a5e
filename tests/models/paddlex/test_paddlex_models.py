"""PaddleX has no rows: its norms are found by their trial, and its attention by its steps. The weights are random."""

import functools
from collections import Counter

import numpy as np
import paddle
import pytest
from paddlex.inference.models.doc_vlm.modeling.paddleocr_vl import PaddleOCRVLForConditionalGeneration
from paddlex.inference.models.text_detection.modeling import PPOCRV5MobileDet, PPOCRV5ServerDet
from paddlex.inference.models.text_recognition.modeling import PPOCRV5MobileRec, PPOCRV5ServerRec

import normdispatch as nd
from models.language_models import calls_of
from normdispatch.verify.tolerances import tolerance
from support.tensors import normal, tensor

LAYERS, VISION_LAYERS, IMAGE, START = 18, 2, 90, 91


def vision_language_model(**options):
    paddle.seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    config = PaddleOCRVLForConditionalGeneration.config_class(
        vocab_size=96,
        num_hidden_layers=LAYERS,
        num_key_value_heads=2,
        head_dim=8,
        image_token_id=IMAGE,
        vision_start_token_id=START,
        rope_scaling={"mrope_section": [1, 1, 2], "rope_type": "default", "type": "default"},
        vision_config={"num_hidden_layers": VISION_LAYERS, "image_size": 28, **sizes},
        **sizes,
    )
    vars(config).update(options)
    model = PaddleOCRVLForConditionalGeneration(config)
    model.eval()
    return model


def read_page(model):
    """A prompt with an image, and then one token against the cache."""
    ids = paddle.to_tensor([[5, START, *[IMAGE] * 4, 7, 8]])
    image = {"pixel_values": tensor(normal(16, 3, 14, 14)), "image_grid_thw": paddle.to_tensor([[1, 4, 4]])}
    options = {"use_cache": True, "return_dict": True}
    with paddle.no_grad():
        first = model(ids, paddle.ones([1, 8]), **image, **options)
        second = model(ids[:, -1:], paddle.ones([1, 9]), past_key_values=first.past_key_values, **options)
    return np.concatenate([first.logits.numpy(), second.logits.numpy()], 1)


def test_every_norm_and_attention_of_paddleocr_vl_is_patched_without_a_registration():
    model = vision_language_model()
    expected = read_page(model)
    patch = nd.patch(model)
    assert patch.skipped == ()
    assert Counter(it.description for it in patch.patched)["nd.rms_norm"] == 37
    np.testing.assert_allclose(read_page(model), expected, 0, tolerance("float32").guard * np.abs(expected).max())
    assert (calls_of("rms_norm"), calls_of("attention")) == (2 * 37, 2 * LAYERS + VISION_LAYERS)
    assert not nd.stats().fallbacks


def test_its_fused_norm_cannot_be_tried_on_a_cpu_and_is_left():
    patch = nd.patch(vision_language_model(fuse_rms_norm=True))
    assert {it.class_name for it in patch.skipped} == {"RMSNorm"}


@pytest.mark.parametrize("cls", [PPOCRV5MobileDet, PPOCRV5ServerDet, PPOCRV5MobileRec, PPOCRV5ServerRec])
def test_pp_ocr_v5_keeps_its_results(cls):
    def run(model):
        x = tensor(normal(2, 3, *([64, 64] if "Det" in cls.__name__ else [48, 192])))
        with paddle.no_grad():
            return model.head(model.model(x))

    paddle.seed(0)
    model = cls(cls.config_class())
    # With the initial statistics, the activations would vanish or saturate on their way.
    for layer in model.sublayers():
        if hasattr(layer, "_momentum"):
            layer._momentum = 0.0
    run(model)
    model.eval()
    assert run(model).std() > run(model).mean() / 100
    patch, differences = nd.patch(model), {}
    assert patch.skipped == ()

    # So deep a net of random weights magnifies rounding, so each patched layer is compared on its own input.
    def compare(name, layer, inputs, output):
        ours, stock = (paddle.utils.flatten(it)[0].numpy() for it in (output, layer.__class__.forward(layer, *inputs)))
        differences[name] = np.abs(ours - stock).max() / np.abs(stock).max()

    layers = dict(model.named_sublayers())
    for record in patch.patched:
        layers[record.name].register_forward_post_hook(functools.partial(compare, record.name))
    run(model)
    assert max(differences.values()) < tolerance("float32").guard
    assert calls_of("batch_norm.normalise") > 30
    nd.reset_stats()
    for layer in layers.values():
        layer._forward_post_hooks.clear()
    run(model)
    assert (calls_of("attention"), calls_of("layer_norm")) == ((0, 0) if "Det" in cls.__name__ else (2, 5))
