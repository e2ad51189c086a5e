"""Give a plug-in device a sound kernel for every one of the CPU's, so that the guard has them all to judge."""

import functools
import importlib

from normdispatch.dtypes import HALVES
from normdispatch.table.entries import native_rule
from normdispatch.table.rules import Listed, Rules


@functools.cache
def mirror(device, has_halves):
    """Call it before `enable`. The kernels run on the CPU in float32, so they round unlike the guard's reference."""
    native = importlib.import_module("normdispatch.table._table")
    kernels = [Listed(*it) for it in native.kernels()]
    rules, backend = Rules(kernels, {}), native.backend_of_plug_in(device)
    for_all_plug_ins = {it.name for it in kernels if it.backend == "CUSTOM" and it.layout != "STRIDED"}
    wanted = {(it.name, it.dtype) for it in kernels if it.backend == "CPU" and it.dtype not in HALVES}
    wanted |= {(name, half) for name, _ in wanted for half in HALVES if has_halves or name == "cast"}
    fields = [
        rules.rule(name, (backend, 0, rules.dtypes[dtype]), "HOST", twin, twin) | {"pair": "", "saved": None}
        for name, dtype in sorted(wanted)
        if name not in for_all_plug_ins and (twin := rules.twin(name, dtype))
    ]
    native.replacement([native_rule(native, it) for it in fields], 0).set_enabled(True, False)
