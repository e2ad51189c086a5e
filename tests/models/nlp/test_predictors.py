"""The zoo and Paddle's vision models, exported and run through a default predictor. Run with -s for stock's faults."""

import contextlib

import numpy as np
import paddle
import pytest
from paddle.vision import models as vision

import normdispatch as nd
from inference.predicting import config_of, our_warnings
from models import zoo
from normdispatch.verify.tolerances import tolerance

VISION = """alexnet densenet121 googlenet inception_v3 mobilenet_v1 mobilenet_v2 mobilenet_v3_small resnet50
resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 vgg11 wide_resnet50_2""".split()  # noqa: SIM905
EXPORTABLE = [it for it in zoo.ZOO if it != "OPT"]  # Paddle cannot trace OPT's mask.
QUICK = "Llama", "BERT"


class FirstOutput(paddle.nn.Layer):
    def __init__(self, model, keywords):
        super().__init__()
        self.model, self.keywords = model, keywords

    def forward(self, inputs):
        count = len(inputs) - len(self.keywords)
        options = {name: inputs[count + index] for index, name in enumerate(self.keywords)}
        return paddle.utils.flatten(self.model(*inputs[:count], **options))[0]


def with_inputs(name):
    if name in VISION:
        paddle.seed(0)
        return FirstOutput(getattr(vision, name)(), []), [zoo.values(1, 3, *[299 if "incep" in name else 224] * 2)]
    model, calls = zoo.build(name), []
    zoo.ZOO[name].run(lambda *given, **named: calls.append((given, named)) or model(*given, **named), zoo.TINY)
    ((given, named),) = calls
    tensors = {key: it for key, it in named.items() if isinstance(it, paddle.Tensor)}
    return FirstOutput(model, list(tensors)), [*given, *tensors.values()]


@pytest.mark.parametrize(
    "name", [it if it in QUICK else pytest.param(it, marks=pytest.mark.large) for it in (*EXPORTABLE, *VISION)]
)
def test_an_exported_model_gives_eagers_result(name, tmp_path):
    model, inputs = with_inputs(name)
    model.eval()
    with paddle.no_grad():
        expected = model(inputs).numpy()
    specs = [paddle.static.InputSpec(it.shape, it.dtype, f"x{index}") for index, it in enumerate(inputs)]
    paddle.jit.save(model, str(tmp_path / "model"), [specs])

    def is_right():
        (actual,) = paddle.inference.create_predictor(config_of(tmp_path / "model")).run(inputs)
        return np.abs(actual.numpy() - expected).max() <= tolerance("float32").guard * np.abs(expected).max()

    stock = "raises"
    with contextlib.suppress(Exception):
        stock = "is right" if is_right() else "is wrong"
    with nd.enable(), our_warnings() as said:
        assert is_right()
    print(f"\n{name} {stock} in stock.", *said)
    assert bool(said) == (stock != "is right")
