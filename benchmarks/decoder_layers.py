"""Two layers of SmolLM2's shape, patched against stock, on one thread. Run it in the environment with PaddleNLP.

Each measurement has a process of its own, because peak memory never falls and MKL reads its variable only once.
"""

from __future__ import annotations

import json
import os
import resource
import subprocess
import sys
import time

from timing import Ratio, Scoreboard

SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SPEED_UPS = {1024: 1.8, 4096: 4.0}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "NORMDISPATCH_NUM_THREADS": "1"}


def measure(tokens: int, is_patched: bool) -> tuple[float, float]:
    """The best seconds of a forward pass, and the MiB that it adds to the peak."""
    import paddle
    from paddlenlp.transformers import LlamaConfig, LlamaModel

    import normdispatch as nd

    model = LlamaModel(LlamaConfig(**SHAPE, vocab_size=256, num_hidden_layers=2, max_position_embeddings=tokens))
    model.eval()
    if is_patched:
        nd.patch(model)
    ids, seconds = paddle.randint(0, 256, [1, tokens]), []
    with paddle.no_grad():
        model(ids[:, :8].clone())
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for _ in range(8 if tokens <= 1024 else 3):
            start = time.perf_counter()
            model(ids)
            seconds.append(time.perf_counter() - start)
    if is_patched and set(nd.stats().calls) != {("rms_norm", "cpu"), ("attention", "cpu")}:
        raise SystemExit(f"these are not the cpu backend's figures: {nd.stats()}")
    return min(seconds), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def in_child(tokens: int, is_patched: bool, variables: dict[str, str]) -> list[float]:
    command = [sys.executable, __file__, json.dumps([tokens, is_patched])]
    child = subprocess.run(command, env=os.environ | ONE_THREAD | variables, capture_output=True, text=True)
    if child.returncode:
        raise SystemExit(child.stderr)
    figures: list[float] = json.loads(child.stdout.splitlines()[-1])
    return figures


def main() -> None:
    board = Scoreboard()
    for variables in {}, {"MKL_DEBUG_CPU_TYPE": "5"}:
        board.section(" ".join(["Two decoder layers", *map("=".join, variables.items())]), ["patched", "stock"])
        for tokens, target in SPEED_UPS.items():
            (ours, our_memory), (stock, stock_memory) = (in_child(tokens, it, variables) for it in (True, False))
            ratios = [Ratio("stock", stock / ours, at_least=target)]
            if tokens == max(SPEED_UPS):
                label = f"{our_memory:.0f} of {stock_memory:.0f} MiB"
                ratios.append(Ratio(label, our_memory / stock_memory, at_most=0.25))
            board.row(f"{tokens} tokens", {"patched": ours * 1e6, "stock": stock * 1e6}, ratios)
    print(board.summary())


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(*json.loads(sys.argv[1]))))
    else:
        main()
