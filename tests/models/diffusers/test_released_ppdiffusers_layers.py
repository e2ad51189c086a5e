"""The patched layers of ppdiffusers that 0.2.0 pickled."""

import pytest

from released.patched import Case, assert_rounds_as_a_new_patch, assert_still_patched, on_wave
from released.stored import load_pickle, wave

FILE = "0.2.0/ppdiffusers_layers"
RMS_NORM, GROUP_NORM = {"rms_norm": 1}, {"group_norm": 1}
RMS_NORMS = {
    "RMSNorm": Case(on_wave(2, 2, 4, begin_norm_axis=1), RMS_NORM, stock_runs=False),
    "RMSNorm without a weight": Case(on_wave(2, 8), RMS_NORM, stock_runs=False),
    "T5LayerNorm": Case(on_wave(2, 8), RMS_NORM),
    "T5LayerNorm of the FiLM decoder": Case(on_wave(2, 8), RMS_NORM),
}
LAYERS = RMS_NORMS | {
    "GroupNorm32": Case(on_wave(2, 4, 4), GROUP_NORM),
    "AdaGroupNorm": Case(lambda layer: layer(wave(1, 4, 2, 2), wave(1, 8)), GROUP_NORM, is_model=True),
    "AttnProcessor": Case(on_wave(1, 3, 8), {"attention": 1}, is_model=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_still_patched(name):
    assert_still_patched(FILE, name, load_pickle(FILE)[name], LAYERS[name])


@pytest.mark.parametrize("name", RMS_NORMS)
def test_a_norm_keeps_its_rounding(name):
    assert_rounds_as_a_new_patch(load_pickle(FILE)[name])
