"""What a saved program says of itself, in either format."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field

from paddle.base import core

_VARIABLE_TYPES = {"float16": core.VarDesc.VarType.FP16, "bfloat16": core.VarDesc.VarType.BF16}
_JSON_MARKS = {"float16": rb'"0\.t_f16"', "bfloat16": rb'"0\.t_bf16"', "int8": rb'"#":\s*"1\.\w*quantize_'}


@dataclass(frozen=True)
class Program:
    is_json: bool = False
    input_shapes: dict[str, list[int]] = field(default_factory=dict)  # A negative size is free.
    op_types: frozenset[str] = frozenset()
    narrow_dtypes: frozenset[str] = frozenset()


def read_program(saved: bytes | None) -> Program:
    if saved is None:
        return Program()
    shapes: dict[str, list[int]] = {}
    if saved.lstrip().startswith(b"{"):
        for op in json.loads(saved)["program"]["regions"][0]["blocks"][0]["ops"]:
            if op["#"] in ("1.data", "1.feed"):
                name = next(it["AT"]["D"] for it in op["A"] if it["N"] == "name")
                shapes[name] = op["O"][0]["TT"]["D"][1]
        marked = frozenset(dtype for dtype, mark in _JSON_MARKS.items() if re.search(mark, saved))
        return Program(True, shapes, frozenset(it.decode() for it in re.findall(rb'"#":\s*"1\.(\w+)', saved)), marked)
    program = core.ProgramDesc(saved)
    blocks = [program.block(it) for it in range(program.num_blocks())]
    ops = [block.op(it) for block in blocks for it in range(block.op_size())]
    tensors = [it for block in blocks for it in block.all_vars() if it.type() == core.VarDesc.VarType.DENSE_TENSOR]
    fed = {name for it in ops if it.type() == "feed" for name in it.output_arg_names()}
    shapes = {it.name(): it.shape() for it in tensors if it.name() in fed}
    dtypes = {dtype for dtype, kind in _VARIABLE_TYPES.items() if any(it.dtype() == kind for it in tensors)}
    types = frozenset(it.type() for it in ops)
    return Program(False, shapes, types, frozenset(dtypes | {"int8" for it in types if "quantize_" in it}))
