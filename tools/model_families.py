"""Patch a tiny model from every folder of an installed model library, and print its table for the manual.

Usage: model_families.py paddlenlp|paddleformers [folder ...]. It exits with 1 if a patched model differs from its
stock self. Each folder gets a process of its own, since a config that did not shrink can exhaust memory.
"""

import contextlib
import importlib.abc
import importlib.metadata
import inspect
import multiprocessing
import pkgutil
import re
import resource
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import Mock

import numpy as np
import paddle

import normdispatch as nd
from normdispatch.verify.tolerances import tolerance

WIDTH, HEADS, LAYERS, LENGTH, IMAGE = 64, 4, 2, 16, 32
# The first pattern that matches an integer option of a config gives its value.
SIZES = {
    r"(num_)?(key_value|query)_(heads|groups)|multi_query_group_num": HEADS,
    r".*(head_dim|head_size|kv_channels|d_kv|d_head|dim_head)": WIDTH // HEADS,
    r".*(_heads?|heads_num)": HEADS,
    r".*(_layers?|depth)": LAYERS,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|d_inner|inner_hidden_size|feed_forward_size)": 2 * WIDTH,
    r".*(hidden_size|embed_dim|emb_dim|embedding_size|d_model|n_embd|d_embed|proj_dim|width|lora_rank)|dim": WIDTH,
    r".*(experts|num_experts_per_tok|moe_k)": 2,
    r"n_group|topk_group": 1,
    r"image_size": IMAGE,
    r"patch_size": IMAGE // 2,
}
# Some models read an option that their config lacks, or tie one size to another.
OPTIONS: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"rope_scaling": {"type": "yarn", "factor": 2, "original_max_position_embeddings": LENGTH}},
    "nezha": {"use_relative_position": True},
    "qwen": {"seq_length": LENGTH},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "lsh"]},
    "yuan": dict.fromkeys(["reset_attention_mask", "reset_position_ids", "use_loss_mask", "causal_mask"], False)
    | {"eod_token": 0, "sep_token": 1, "max_position_embeddings": LENGTH, "num_key_value_heads": HEADS},
}
SECONDS, BYTES = 120, 12 << 30


class Row(NamedTuple):
    outcome: str
    remark: str = ""


def placeholder(name: str) -> Any:
    """Return an empty class. It has no metaclass of its own, which would conflict with that of a second base."""
    if name.startswith("_"):
        raise AttributeError(name)
    # These are enumerations, whose members are the defaults of arguments.
    return Mock() if name.endswith("Type") else type(name, (), {"transform_rules": {}})


class PaddleFleetPlaceholder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Many folders import PaddleFleet, which needs a GPU, for a second model beside their own."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.startswith("paddlefleet") else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = placeholder


def tiny_config(cls: Any, **given: Any) -> Any:
    defaults = vars(cls())
    options = {}
    for name, value in defaults.items():
        if name.endswith("_config") and hasattr(value, "to_dict"):
            options[name] = tiny_config(type(value)).to_dict()
        elif type(value) is int or (value is None and name == "num_key_value_heads"):
            options |= next(({name: size} for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), {})
    return cls(**options | {"dtype": "float32"} | given)


def inputs_for(model: Any) -> Iterator[dict[str, Any]]:
    """Yield the usual inputs, and then add those that some models cannot do without."""
    rng = np.random.default_rng(0)
    ids, zeros = rng.integers(3, 20, [2, LENGTH]), np.zeros([2, LENGTH], np.int64)
    usual = {
        "input_ids": ids,
        "decoder_input_ids": ids,
        "pixel_values": rng.standard_normal([2, 3, IMAGE, IMAGE], np.float32),
        "bbox": np.sort(rng.integers(0, 20, [2, LENGTH, 4])),
        "pinyin_ids": np.ones([2, LENGTH, 8], np.int64),
    }
    names = inspect.signature(model.forward).parameters
    # A language model that can also take images needs them in a form of its own.
    if "image_grid_thw" in names:
        del usual["pixel_values"]
    positions = {"position_ids": zeros + np.arange(LENGTH), "token_type_ids": zeros}
    square = {"attention_mask": np.ones([2, 1, LENGTH, LENGTH], np.float32)}
    for more in ({}, positions, positions | {"attention_mask": zeros + 1}, square, positions | square):
        yield {name: paddle.to_tensor(value) for name, value in (usual | more).items() if name in names}


def first_tensor(result: Any) -> Any:
    while not isinstance(result, paddle.Tensor):
        result = next(it for it in (result.values() if isinstance(result, dict) else result) if it is not None)
    return result.numpy()


def model_classes(library: str, folder: str) -> Iterator[Any]:
    """The bare models come first, and among them those with the shortest names."""
    package = importlib.import_module(f"{library}.transformers.{folder}")
    base = importlib.import_module(f"{library}.transformers.model_utils").PretrainedModel
    for name in sorted(it.name for it in pkgutil.iter_modules(package.__path__) if it.name.startswith("modeling"))[:1]:
        module = importlib.import_module(f"{package.__name__}.{name}")
        found = [it for it in vars(module).values() if isinstance(it, type) and issubclass(it, base)]
        found = [it for it in found if it.__module__ == module.__name__ and "forward" in vars(it)]
        yield from sorted(found, key=lambda it: (not it.__name__.endswith("Model"), len(it.__name__)))[:4]


def run(model: Any, inputs: dict[str, Any]) -> Any:
    paddle.seed(0)
    np.random.seed(0)
    with paddle.no_grad():
        return first_tensor(model(**inputs))


def survey(library: str, folder: str) -> Row:
    try:
        classes = list(model_classes(library, folder))
    except Exception:
        traceback.print_exc()
        return Row("not built", "It cannot be imported without packages that need a GPU")
    built = []
    for cls in classes:
        try:
            model = cls(tiny_config(cls.config_class, fuse_rms_norm=False, **OPTIONS.get(folder, {})))
        except Exception:
            traceback.print_exc()
            continue
        model.eval()
        built.append(model)
        for inputs in inputs_for(model):
            try:
                expected = run(model, inputs)
            except Exception:
                traceback.print_exc()
                continue
            return outcome_of_run(model, inputs, expected)
    if not built:
        return Row("not built", "It has no model of its own that a config alone can build")
    patch = nd.patch(built[0])
    is_patched = any("nd.attention" in it.description for it in patch.patched)
    why = "The stock model raises here, or needs inputs of its own"
    return Row("patched, but not run" if is_patched else "not run", ". ".join([why, *left_by(patch)]))


def left_by(patch: nd.Patch) -> list[str]:
    return list(dict.fromkeys(f"`{it.class_name}` is left: {it.reason.partition(';')[0]}" for it in patch.skipped))


def outcome_of_run(model: Any, inputs: dict[str, Any], expected: Any) -> Row:
    patch = nd.patch(model)
    nd.reset_stats()
    np.testing.assert_allclose(run(model, inputs), expected, 0, tolerance("float32").guard * np.abs(expected).max())
    ops, left = {op for op, _ in nd.stats().calls}, left_by(patch)
    if "attention" in ops or "attention.matmul" not in ops:
        return Row("fused" if "attention" in ops else "left" if left else "no attention", ". ".join(left))
    why = "Its steps are not those of the fused op, or it always returns its weights"
    return Row("guarded only", ". ".join([why, *left]))


def in_child(library: str, folder: str, results: Connection) -> None:
    print(f"== {folder}", file=sys.stderr)
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    with contextlib.redirect_stdout(sys.stderr):
        results.send(survey(library, folder))


def survey_in_child(library: str, folder: str) -> Row:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=in_child, args=(library, folder, sender))
    child.start()
    sender.close()
    try:
        row: Row = receiver.recv() if receiver.poll(SECONDS) else Row("not run", "It takes too long")
    except EOFError:
        row = Row("FAILED", "The patched model differs or raises; see the error output")
    child.kill()
    child.join()
    return row


def main(library: str, *chosen: str) -> int:
    with contextlib.redirect_stdout(sys.stderr):
        root = Path(str(importlib.import_module(f"{library}.transformers").__file__)).parent
        importlib.import_module(f"{library}.transformers.model_utils")
    if library == "paddleformers":
        sys.meta_path.append(PaddleFleetPlaceholder())
        vars(sys.modules["paddleformers.utils.import_utils"])["is_paddlefleet_available"] = lambda: True
    folders = chosen or sorted({it.parent.name for it in root.glob("*/modeling*.py")} - {"auto"})
    groups: dict[Row, list[str]] = {}
    for folder in folders:
        groups.setdefault(survey_in_child(library, folder), []).append(folder)
    print(f"## {library} {importlib.metadata.version(library)}\n\n| Attention | Folders | Why |\n|---|---|---|")
    for row in sorted(groups):
        print(f"| {row.outcome} | {', '.join(groups[row])} | {row.remark} |")
    return int(any(row.outcome == "FAILED" for row in groups))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
