"""Export PP-OCRv5's mobile models with random weights, as PaddleOCR expects them, and draw a page for them to read."""

from __future__ import annotations

import os
import string
import sys
from pathlib import Path
from typing import Any

os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"

import numpy as np
import paddle
import yaml
from paddlex.inference.models.text_detection.modeling import PPOCRV5MobileDet
from paddlex.inference.models.text_recognition.modeling import PPOCRV5MobileRec
from PIL import Image, ImageDraw, ImageFont

DETECTOR, RECOGNISER = "PP-OCRv5_mobile_det", "PP-OCRv5_mobile_rec"
CHARACTERS = string.ascii_letters + string.digits
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
DECODE = {"DecodeImage": {"channel_first": False, "img_mode": "BGR"}}
STEPS = {
    DETECTOR: {
        "PreProcess": {
            "transform_ops": [
                DECODE,
                {"DetResizeForTest": {"resize_long": 960}},
                {"NormalizeImage": {"mean": MEAN, "std": STD, "order": "hwc", "scale": "1./255."}},
                {"ToCHWImage": None},
            ]
        },
        "PostProcess": {"name": "DBPostProcess", "thresh": 0.3, "box_thresh": 0.6, "unclip_ratio": 1.5},
    },
    RECOGNISER: {
        "PreProcess": {"transform_ops": [DECODE, {"RecResizeImg": {"image_shape": [3, 48, 320]}}]},
        "PostProcess": {"name": "CTCLabelDecode", "character_dict": list(CHARACTERS)},
    },
}


def page(width: int = 640, height: int = 448) -> Image.Image:
    image = Image.new("RGB", (width, height), "white")
    for line, top in enumerate(range(40, height - 40, 90)):
        text = f"Line {line} of a page for the predictor " * 4
        ImageDraw.Draw(image).text((40, top), text[: width // 20], "black", ImageFont.load_default(32))
    return image


def as_input(image: Image.Image) -> Any:
    return ((np.asarray(image) / 255 - MEAN) / STD).transpose(2, 0, 1)[None].astype(np.float32, order="C")


def _make_it_find_something(detector: Any, x: Any) -> None:
    """Random weights see no text. So the last layer is fitted to the rows of the page that have ink."""
    last, seen = [it for it in detector.sublayers() if isinstance(it, paddle.nn.Conv2DTranspose)][-1], []
    hook = last.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].numpy()[0]))
    with paddle.no_grad():
        detector(paddle.to_tensor(x))
    hook.remove()
    features = np.concatenate([seen[0], np.ones_like(seen[0][:1])]).reshape(len(seen[0]) + 1, -1).T
    has_ink = (x[0, 0, ::2, ::2] < 0).any(1, keepdims=True) & (x[0, 0, ::2, ::2] < 0).any(0)
    fit = np.linalg.lstsq(features, 20.0 * has_ink.ravel() - 8, rcond=1e-3)[0].astype(np.float32)
    last.weight.set_value(np.broadcast_to(fit[:-1, None, None, None], last.weight.shape).copy())
    last.bias.set_value(fit[-1:])


def export(name: str, folder: Path) -> Path:
    paddle.seed(0)
    if name == DETECTOR:
        model, shape, example = PPOCRV5MobileDet(PPOCRV5MobileDet.config_class()), [None, 3, None, None], page()
    else:
        config = PPOCRV5MobileRec.config_class(head_out_channels=len(CHARACTERS) + 2)
        model, shape, example = PPOCRV5MobileRec(config), [None, 3, 48, None], page().crop((0, 36, 320, 84))
    net = paddle.nn.Sequential(model.model, model.head)
    # With the initial statistics, the activations would vanish or saturate on their way.
    for layer in net.sublayers():
        if hasattr(layer, "_momentum"):
            layer._momentum = 0.0
    with paddle.no_grad():
        net(paddle.to_tensor(as_input(example)))
    net.eval()
    if name == DETECTOR:
        _make_it_find_something(net, as_input(example))
    paddle.jit.save(net, str(folder / name / "inference"), [paddle.static.InputSpec(shape, "float32", "x")])
    (folder / name / "inference.yml").write_text(yaml.safe_dump({"Global": {"model_name": name}, **STEPS[name]}))
    return folder / name


def command(folder: Path, results: Path) -> list[str]:
    """Return the arguments for Python that run PaddleOCR's own command line, with its default settings."""
    options = {"input": folder / "page.png", "save_path": results}
    for step, name in {"detection": DETECTOR, "recognition": RECOGNISER}.items():
        options |= {f"text_{step}_model_name": name, f"text_{step}_model_dir": folder / name}
    # These would download more models.
    options |= dict.fromkeys(["use_doc_orientation_classify", "use_doc_unwarping", "use_textline_orientation"], False)
    return ["-m", "paddleocr", "ocr", *(f"--{name}={value}" for name, value in options.items())]


def prepare(folder: Path) -> None:
    export(DETECTOR, folder), export(RECOGNISER, folder)
    page().save(folder / "page.png")
    (folder / "font.ttf").write_bytes(ImageFont.load_default(32).font_bytes)


if __name__ == "__main__":
    prepare(Path(sys.argv[1]))
