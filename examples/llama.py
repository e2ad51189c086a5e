"""Generate text with PaddleNLP's Llama on the CPU, stock and patched, and compare tokens and speed.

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
DECODE_TARGET = 1.1
PREFILL_TARGET, PREFILL_TOKENS = 1.15, 1024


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
def patched(model: paddle.nn.Layer):
    patch = nd.patch(model)
    try:
        yield patch
    finally:
        patch.undo()


def generate_both(model: paddle.nn.Layer, prompt: list[int], count: int) -> tuple[Generation, Generation]:
    """Stock and patched take turns token by token, on the same weights, so that noise hits both alike."""
    stock, ours = Generation(model, prompt), Generation(model, prompt)
    for _ in range(count):
        stock.step()
        with patched(model):
            ours.step()
    return stock, ours


def print_speeds(title: str, tokens: int, stock: list[float], ours: list[float], target: float | None) -> None:
    """`stock` and `ours` are the seconds that each pass over this many tokens took."""
    stock_speed, our_speed = (tokens / statistics.median(seconds) for seconds in (stock, ours))
    speedup = our_speed / stock_speed
    verdict = f" (target {target}x: {'met' if speedup >= target else 'missed'})" if target else ""
    print(f"\n{title}, median of {len(ours)} each")
    print(f"stock:   {stock_speed:.2f} tokens/s")
    print(f"patched: {our_speed:.2f} tokens/s")
    print(f"speed-up {speedup:.3f}x{verdict}", flush=True)


def calls_off_the_cpu_backend(layers: int, passes: int) -> list[str]:
    failures = []
    for op, calls in {"rms_norm": (2 * layers + 1) * passes, "attention": layers * passes}.items():
        on_cpu = nd.stats().calls.get((op, "cpu"), 0)
        if on_cpu != calls:
            failures.append(f"{on_cpu} of {calls} {op} calls ran on the cpu backend")
    return failures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", type=Path, help=f"a folder with a Hugging Face Llama (default: download {MODEL})")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=40, help="tokens to generate (default: %(default)s)")
    parser.add_argument("--repeats", type=int, default=3, help="generations to time (default: %(default)s)")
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
    model, tokenizer = load(working_copy(arguments.model))
    with patched(model) as patch:
        print(patch, flush=True)

    prompt = encode_chat(tokenizer, arguments.prompt)
    nd.reset_stats()
    runs = [generate_both(model, prompt, arguments.tokens) for _ in range(arguments.repeats)]
    print(f"\nprompt:  {arguments.prompt}")
    print(f"stock:   {tokenizer.decode(runs[0][0].tokens)!r}")
    print(f"patched: {tokenizer.decode(runs[0][1].tokens)!r}")
    stock, ours = ([seconds for run in runs for seconds in run[side].decode_seconds] for side in (0, 1))
    print_speeds("decode steps", 1, stock, ours, DECODE_TARGET)

    if length := arguments.prefill:
        long_prompt = list(itertools.islice(itertools.cycle(prompt), length))
        prefills = [generate_both(model, long_prompt, 1) for _ in range(arguments.prefill_repeats)]
        stock, ours = ([run[side].prefill_seconds for run in prefills] for side in (0, 1))
        target = PREFILL_TARGET if length == PREFILL_TOKENS else None
        print_speeds(f"prefill of {length} tokens", length, stock, ours, target)
        runs += prefills
    print(f"\n{nd.stats()}")

    failures = calls_off_the_cpu_backend(model.config.num_hidden_layers, sum(len(run[1].tokens) for run in runs))
    if any(a.tokens != b.tokens for a, b in runs):
        failures.append("the patched model's tokens differ from the stock model's")
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
