"""PaddleOCR's own command line and pipeline, with their default settings, on PP-OCRv5 with random weights."""

import importlib
from pathlib import Path


def test_it_raises_in_stock_and_under_run_reads_what_it_reads_without_onednn(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples" / "ocr")
    demo = importlib.import_module("demo")
    demo.prepare(tmp_path)
    stock, plain, ours = (demo.read_page(tmp_path, way) for way in demo.WAYS)
    assert stock.lines is None
    assert "ConvertPirAttribute2RuntimeAttribute not support" in stock.messages[0]
    assert ours.lines == plain.lines
    assert any(text for text, _ in ours.lines)
    assert [it.partition(" now runs ")[2] for it in ours.messages] == ["without the oneDNN kernel nearest_interp."]
