import paddle
import pytest

import normdispatch as nd
from models.core.layers import Model, Norm


class MysteryRMSNorm(paddle.nn.Layer):
    pass


class CopiedLayerNorm(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([4])
        self.variance_epsilon = 1e-6


class HolderRMSNormPipe(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm = Norm()


def test_the_summary_groups_alike_layers():
    model = Model()
    model.extra = MysteryRMSNorm()
    assert str(nd.patch(model)).splitlines() == [
        "Model: 4 layers patched, 1 skipped",
        "  patched 3 x Norm -> nd.rms_norm",
        "    at blocks.*.*",
        "  patched 1 x NormPipe -> nd.rms_norm",
        "    at last",
        "  skipped 1 x MysteryRMSNorm: unknown class; if it is an RMSNorm, describe it with "
        "nd.register_rms_norm(MysteryRMSNorm, ...)",
        "    at extra",
        "Other ops are guarded only under nd.enable(), or `normdispatch run your_script.py`.",
    ]


def test_the_summary_stays_short_when_names_differ():
    model = paddle.nn.LayerDict({name: Norm() for name in "abcdefg"})
    patch = nd.patch(model)
    assert str(patch).splitlines()[-2] == "    at a, b, c, d and 3 more"
    assert [layer.name for layer in patch.patched] == list("abcdefg")


def test_the_headline_tells_of_earlier_calls_and_of_undo():
    norm = Norm()
    nd.patch(norm)
    patch = nd.patch(norm)
    patch.undo()
    assert str(patch).splitlines()[0] == "Norm: 1 layer patched (1 by an earlier call), 0 skipped (undone)"


@pytest.mark.parametrize("cls", [MysteryRMSNorm, CopiedLayerNorm])
def test_a_lookalike_is_skipped_with_advice(cls):
    (skipped,) = nd.patch(paddle.nn.Sequential(cls())).skipped
    assert (skipped.name, skipped.class_name) == ("0", cls.__name__)
    assert f"nd.register_rms_norm({cls.__name__}" in skipped.reason


def test_holders_other_norms_and_our_own_layer_are_not_listed():
    patch = nd.patch(paddle.nn.Sequential(HolderRMSNormPipe(), paddle.nn.LocalResponseNorm(4), nd.nn.RMSNorm(4)))
    assert ([layer.name for layer in patch.patched], patch.skipped) == (["0.norm"], ())
