import numpy as np
import pytest
from ppdiffusers.models import normalization, t5_film_transformer
from ppdiffusers.models.attention_processor import SpatialNorm
from ppdiffusers.models.lvdm_util import GroupNorm32
from ppdiffusers.transformers.t5.modeling import T5LayerNorm

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import EPSILON, WIDTH, assert_patched_matches_stock, set_random_weight
from models.language_models import calls_of
from models.library_source import classes_with_rms_arithmetic
from normdispatch.models.libraries.ppdiffusers import LIBRARY
from support.tensors import assert_close, normal, tensor, values


def normalised(x, axes=-1):
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + EPSILON)


def test_the_table_names_every_rms_norm_in_the_source():
    assert set(classes_with_rms_arithmetic("ppdiffusers")) == set(LIBRARY.rows)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(2, 3, WIDTH), (2, 3, 4, WIDTH)])
@pytest.mark.parametrize("is_affine", [True, False])
def test_the_rms_norm_returns_its_result(is_affine, shape, dtype):
    layer, x = normalization.RMSNorm(WIDTH, EPSILON, is_affine), tensor(normal(*shape), dtype)
    if is_affine:
        set_random_weight(layer, dtype)
    assert len(nd.patch(layer).patched) == 1
    y = layer(hidden_states=x)
    assert (y.dtype, calls_of("rms_norm")) == (x.dtype, 1)
    assert_close(y, normalised(values(x)) * (values(layer.weight) if is_affine else 1))


def test_the_rms_norm_takes_a_first_axis():
    layer, x = normalization.RMSNorm(WIDTH, EPSILON), tensor(normal(2, 4, WIDTH // 4))
    nd.patch(layer)
    assert_close(layer(x, begin_norm_axis=1), normalised(values(x), (1, 2)))


def test_the_rms_norm_is_left_in_another_release(monkeypatch):
    monkeypatch.setattr("ppdiffusers.__version__", "0.1.0")
    (skipped,) = nd.patch(normalization.RMSNorm(WIDTH, EPSILON)).skipped
    assert "0.29.0, not 0.1.0" in skipped.reason


@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("bfloat16", "bfloat16"), ("bfloat16", "float32")])
@pytest.mark.parametrize("cls", [T5LayerNorm, t5_film_transformer.T5LayerNorm])
def test_the_t5_norms_match_stock(cls, dtypes):
    layer = cls([WIDTH] if cls is not T5LayerNorm else WIDTH, EPSILON)
    set_random_weight(layer, dtypes[1])
    assert_patched_matches_stock(layer, dtypes[0])


@pytest.mark.parametrize(
    ("build", "shapes", "op"),
    [
        (lambda: normalization.AdaGroupNorm(8, 8, 2), [(2, 8, 3, 3), (2, 8)], "group_norm"),
        (lambda: normalization.AdaLayerNormContinuous(8, 4), [(2, 3, 8), (2, 4)], "layer_norm"),
        (lambda: SpatialNorm(32, 4), [(2, 32, 4, 4), (2, 4, 2, 2)], "group_norm"),
    ],
)
def test_the_norm_inside_an_adaptive_layer_is_patched(build, shapes, op):
    def run(layer):
        return layer(*(tensor(normal(*shape)).astype("float32") for shape in shapes))

    layer = build()
    stock = StockRun(layer, run)
    patch = nd.patch(layer)
    assert (len(patch.patched), patch.skipped) == (1, ())
    stock.assert_matches(run(layer))
    assert calls_of(op) == 1


def test_a_group_norm_that_casts_keeps_its_casts():
    layer, x = GroupNorm32(1, 4, EPSILON), tensor(normal(2, 4, 8), "bfloat16")
    nd.patch(layer)
    y = layer(x)
    assert (y.dtype, calls_of("group_norm")) == (x.dtype, 1)
    assert_close(y, normalised(values(x) - values(x).mean((1, 2), keepdims=True), (1, 2)))
