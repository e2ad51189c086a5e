"""PaddleX's PaddleOCR-VL reads one page, stock and with normdispatch. It has its real widths, and a few layers."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from timing import Ratio, Scoreboard, megabytes

_GRID, _VISION_LAYERS, _TEXT_LAYERS, _NEW_TOKENS = (1, 84, 60), 2, 2, 16
_IMAGE, _START = 100295, 101305
_WAYS = {"stock": {}, "stock, MKL_DEBUG_CPU_TYPE=5": {"MKL_DEBUG_CPU_TYPE": "5"}, "ours": {}}


def _read_page(way: str) -> None:
    os.environ["PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK"] = "True"
    import paddle
    from paddlex.inference.models.doc_vlm.modeling.paddleocr_vl import PaddleOCRVLForConditionalGeneration as Model

    import normdispatch as nd

    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "image_size": 384}
    config = Model.config_class(
        vocab_size=103424, hidden_size=1024, intermediate_size=3072, num_attention_heads=16, num_key_value_heads=2,
        head_dim=128, num_hidden_layers=_TEXT_LAYERS, image_token_id=_IMAGE, vision_start_token_id=_START,
        rope_scaling={"mrope_section": [16, 24, 24], "rope_type": "default", "type": "default"},
        vision_config={"num_hidden_layers": _VISION_LAYERS, **vision},
    )  # fmt: skip
    paddle.seed(0)
    (model := Model(config)).eval()
    patches = _GRID[1] * _GRID[2]
    ids = paddle.to_tensor([[5, _START, *[_IMAGE] * (patches // 4), 7, 8]])
    inputs = {"pixel_values": paddle.randn([patches, 3, 14, 14]), "image_grid_thw": paddle.to_tensor([_GRID])}
    loaded = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    start, tokens, length = time.perf_counter(), [], ids.shape[1]
    if way == "ours":
        nd.enable(), nd.configure(num_threads=1), nd.patch(model)
    with paddle.no_grad():
        for step in range(_NEW_TOKENS):
            result = model(ids, paddle.ones([1, length + step]), use_cache=True, return_dict=True, **inputs)
            ids, inputs = result.logits[:, -1:].argmax(-1), {"past_key_values": result.past_key_values}
            tokens.append(ids.item())
    print(json.dumps([time.perf_counter() - start, megabytes("VmHWM") - loaded, tokens]))


def main() -> None:
    board, figures = Scoreboard(), {}
    board.section("PaddleOCR-VL on one thread, from a cold start")
    for way, variables in _WAYS.items():
        ended = subprocess.run(
            [sys.executable, __file__, way], env=os.environ | variables, stdout=subprocess.PIPE, check=True
        )
        figures[way] = seconds, peak, _ = json.loads(ended.stdout.splitlines()[-1])
        board.row(f"{way}: {seconds:.1f} s, {peak:.0f} MB above the loaded model", {}, [])
    stock, as_on_intel, ours = figures.values()
    if ours[2] != stock[2]:
        raise SystemExit("our tokens differ from stock Paddle's")
    board.row(
        "over stock", {}, [Ratio("speed", stock[0] / ours[0], 4), Ratio("memory", ours[1] / stock[1], at_most=1 / 3)]
    )
    board.row("over stock, as on Intel", {}, [Ratio("speed", as_on_intel[0] / ours[0], 1)])
    print(board.summary())


if __name__ == "__main__":
    _read_page(sys.argv[1]) if sys.argv[1:] else main()
