"""Generate text with PaddleNLP's Llama on the CPU, stock, enabled and patched, and compare tokens and speed.

Usage: python examples/llama.py [--model FOLDER] [--prompt TEXT] [--tokens N] [--repeats N]
                                [--prefill N] [--prefill-repeats N]
"""

import argparse
import contextlib
import hashlib
import itertools
import logging
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

os.environ.setdefault("GLOG_minloglevel", "2")
logging.disable(logging.WARNING)
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import paddle
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars
    from paddlenlp.transformers import LlamaForCausalLM
    from tokenizers import Tokenizer

    import normdispatch as nd

# PaddleNLP calls functions that Paddle has deprecated.
warnings.filterwarnings("ignore", "(?s).*deprecated", module="paddlenlp")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = ["*.json", "*.safetensors"]
PROMPT = "Explain in a few sentences why the sky is blue."
PREFILL_TOKENS = 512
# The first is what the others are compared with.
WAYS = [(dtype, way) for dtype in ("float32", "bfloat16") for way in ("stock", "enabled", "enabled and patched")]


def working_copy(source: Path | None = None) -> Path:
    """A cached copy of the model's folder, since PaddleNLP writes converted weights beside the originals."""
    disable_progress_bars()
    source = source or Path(snapshot_download(MODEL, allow_patterns=MODEL_FILES))
    files = sorted(file for pattern in MODEL_FILES for file in source.glob(pattern))
    identity = repr([(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "normdispatch" / "models"
    folder = cache / hashlib.sha256(identity.encode()).hexdigest()[:16]
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that an interrupted copy is never taken for a whole one.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            partial = Path(scratch, "model")
            partial.mkdir()
            for file in files:
                shutil.copyfile(file, partial / file.name)
            partial.rename(folder)
    return folder


def load(folder: Path, dtype: str = "float32") -> tuple[paddle.nn.Layer, Tokenizer]:
    paddle.set_device("cpu")
    model = LlamaForCausalLM.from_pretrained(str(folder), dtype=dtype, convert_from_torch=True)
    model.eval()
    return model, Tokenizer.from_file(str(folder / "tokenizer.json"))


def encode_chat(tokenizer: Tokenizer, prompt: str) -> list[int]:
    return tokenizer.encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n").ids


@dataclass
class Generation:
    """Greedy decoding with a key-value cache, one timed step at a time."""

    model: paddle.nn.Layer
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    decode_seconds: list[float] = field(default_factory=list)
    prefill_seconds: float = 0.0
    cache: object = None

    @paddle.no_grad()
    def step(self) -> None:
        start = time.perf_counter()
        input_ids = paddle.to_tensor([self.tokens[-1:] or self.prompt])
        position = len(self.prompt) + len(self.tokens)
        position_ids = paddle.arange(position - input_ids.shape[1], position).unsqueeze(0)
        logits, self.cache = self.model(input_ids, position_ids, use_cache=True, past_key_values=self.cache)[:2]
        token = int(logits[0, -1].argmax())
        if self.tokens:
            self.decode_seconds.append(time.perf_counter() - start)
        else:
            self.prefill_seconds = time.perf_counter() - start
        self.tokens.append(token)


@contextlib.contextmanager
def run_as(way: str, model: paddle.nn.Layer) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if "enabled" in way:
            stack.enter_context(nd.enable())
        if "patched" in way:
            stack.callback(nd.patch(model).undo)
        yield


def generate(model: paddle.nn.Layer, prompt: list[int], count: int) -> Generation:
    generation = Generation(model, prompt)
    for _ in range(count):
        generation.step()
    return generation


def kernels_that_did_not_run(way: str) -> list[str]:
    ops = ["paddle.matmul"] * ("enabled" in way) + ["rms_norm", "attention"] * ("patched" in way)
    return [op for op in ops if (op, "cpu") not in nd.stats().calls]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", type=Path, help=f"a folder with a Hugging Face Llama (default: download {MODEL})")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=40, help="tokens to generate (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=2, help="generations to time (default: %(default)s)")
    parser.add_argument(
        "--prefill",
        type=int,
        default=PREFILL_TOKENS,
        help="tokens in the timed prefill; 0 skips it (default: %(default)s)",
    )
    parser.add_argument("--prefill-repeats", type=int, default=2, help="prefills to time (default: %(default)s)")
    arguments = parser.parse_args()
    for name, least in {"tokens": 2, "repeats": 1, "prefill": 0, "prefill_repeats": 1}.items():
        if getattr(arguments, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    for pattern in ("config.json", "tokenizer.json", "*.safetensors") if arguments.model else ():
        if not any(arguments.model.glob(pattern)):
            parser.error(f"{arguments.model} has no {pattern}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    folder, failures, texts = working_copy(arguments.model), [], {}
    models = {dtype: load(folder, dtype) for dtype in dict(WAYS)}
    print(f"prompt: {arguments.prompt}\n\n{'tokens a second':<32}{'decode':>8}{'prefill':>9}")
    for dtype, way in WAYS:
        (model, tokenizer), label = models[dtype], f"{dtype}, {way}"
        prompt = encode_chat(tokenizer, arguments.prompt)
        long_prompt = list(itertools.islice(itertools.cycle(prompt), arguments.prefill))
        nd.reset_stats()
        try:
            with run_as(way, model):
                runs = [generate(model, prompt, arguments.tokens) for _ in range(arguments.repeats)]
                prefills = [
                    generate(model, long_prompt, 1) for _ in range(arguments.prefill_repeats * bool(long_prompt))
                ]
        except RuntimeError as error:
            if (dtype, way) != ("bfloat16", "stock"):
                raise
            print(f"{label:<32}raises: {str(error).strip().partition('.')[0]}")
            continue
        decode = 1 / statistics.median(it for run in runs for it in run.decode_seconds)
        prefill = f"{len(long_prompt) / min(it.prefill_seconds for it in prefills):>9.0f}" if prefills else ""
        print(f"{label:<32}{decode:>8.1f}{prefill}", flush=True)
        texts[label] = tokenizer.decode(runs[0].tokens)
        failures += [f"{op} did not run on the cpu backend in {label}" for op in kernels_that_did_not_run(way)]
        # Rounding to bfloat16 may well turn a close choice of token.
        if dtype == "float32" and texts[label] != texts["float32, stock"]:
            failures.append(f"the tokens of {label} differ from the stock model's")
    for text in dict.fromkeys(texts.values()):
        print(f"\n{'; '.join(label for label, it in texts.items() if it == text)}:\n{text!r}")
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
