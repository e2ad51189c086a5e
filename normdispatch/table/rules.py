"""Decide, from Paddle's table and the policy, which entries we wrap or add, and what each of them does."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from normdispatch.dtypes import HALVES
from normdispatch.table import policy

Key = tuple[int, int, int]  # These are Paddle's numbers for a backend, a layout and a dtype.
Fields = dict[str, Any]  # These are the fields of a Rule in native/entry.h.

_ANY_LAYOUT = 0
_OTHER_ARGUMENTS = "was written for another Paddle, and takes other arguments"
_NOT_DEVICES = frozenset({"CPU", "ONEDNN", "CUSTOM"})  # CUSTOM has Paddle's own kernels for every plug-in.
_BUILT_IN = frozenset({"GPU", "GPUDNN", "XPU", "KPS"})
_PRECISE = {"float32": "float64", "float16": "float64", "bfloat16": "float64", "complex64": "complex128"}
_NARROW = {"bool": policy.EXACT_FOR_BOOL, **dict.fromkeys(("uint8", "int8", "int16"), policy.EXACT_FOR_INTEGERS)}


class Listed(NamedTuple):
    name: str
    backend: str
    layout: str
    dtype: str
    key: Key
    signature: tuple[str, list[int], str] | None  # It is None unless the kernel is a function of dense tensors.


@functools.cache
def _is_among(name: str, names: frozenset[str]) -> bool:
    return name in names or any(it.endswith("*") and name.startswith(it[:-1]) for it in names)


def reason_to_leave(name: str) -> str | None:
    return next((reason for reason, names in policy.LEFT_ALONE.items() if _is_among(name, names)), None)


class Rules:
    """`devices` has the number of each device's backend, which a plug-in without kernels has too.

    `substituted` has the names and dtypes of the kernels for which the `cpu` backend has its own. With `wraps_all`,
    the CPU's other kernels get entries too, which only tell the doctor of their calls.
    """

    def __init__(
        self,
        kernels: Iterable[Listed],
        devices: Mapping[str, int],
        left_devices: Collection[str] = (),
        substituted: Collection[tuple[str, str]] = (),
        wraps_all: bool = False,
    ) -> None:
        self._devices, self._left_devices, self._substituted = devices, left_devices, substituted
        self._wraps_all = wraps_all
        self._kernels: dict[str, list[Listed]] = defaultdict(list)
        self._on_cpu: dict[str, dict[str, Listed]] = defaultdict(dict)
        self.dtypes: dict[str, int] = {}
        for it in kernels:
            self.dtypes[it.dtype] = it.key[2]
            if it.layout != "STRIDED":
                self._kernels[it.name].append(it)
            if it.backend == "CPU" and it.key[1] == _ANY_LAYOUT:
                self._on_cpu[it.name][it.dtype] = it

    def __iter__(self) -> Iterator[Fields]:
        """An entry that widens comes after the one that it calls."""
        for name in list(self._kernels):
            yield from self.on_cpu(name)
            yield from filter(None, map(self._wrapping, self._kernels[name]))
            for device, backend in self._devices.items():
                yield from () if device in self._left_devices else self._missing_on(backend, name)

    def wrong_signatures(self, backend: int) -> list[str]:
        """Return the device's kernels that take other arguments than Paddle gives them."""
        own = (it for kernels in self._kernels.values() for it in kernels if it.key[0] == backend and it.signature)
        return sorted(
            {
                it.name
                for it in own
                if (twin := self.twin(it.name, it.dtype)) and self._objection(it, twin) == _OTHER_ARGUMENTS
            }
        )

    def twin(self, name: str, dtype: str) -> Listed | None:
        """Return the CPU's kernel that serves this dtype."""
        if reason_to_leave(name):
            return None
        wider = ["float32"] if dtype in HALVES else ["int32", "int64"] if name in _NARROW.get(dtype, ()) else []
        wider = [] if _is_among(name, policy.NEVER_WIDENED) else wider
        order = [*wider, dtype] if dtype in HALVES else [dtype, *wider]
        return next((it for it in map(self._on_cpu[name].get, order) if it and it.signature), None)

    def on_cpu(self, name: str) -> Iterator[Fields]:
        own = self._on_cpu[name]
        for dtype in dict.fromkeys([*own, *HALVES, *_NARROW]):
            twin, present = self.twin(name, dtype), own.get(dtype)
            if twin is None or (present and not present.signature):
                continue
            key = twin.key[0], _ANY_LAYOUT, self.dtypes[dtype]
            if twin is not present and (not present or name in policy.POOR_IN_HALF):
                yield self.rule(name, key, "HOST", twin, twin) | {"is_missing": not present}
            elif twin is not present and name not in policy.READ_ONLY_SIZES:
                yield self.rule(name, key, "CHECKED", present or twin, twin)
            elif (
                name in policy.SCRATCH or name in policy.SCRATCH_FOR_EMPTY_INPUTS or (name, dtype) in self._substituted
            ) or (self._wraps_all and twin is present):
                yield self.rule(name, key, "UNCHECKED", twin, twin)

    def _wrapping(self, own: Listed) -> Fields | None:
        if own.backend in _NOT_DEVICES or own.backend in self._left_devices or own.signature is None:
            return None
        if own.name in policy.READ_ONLY_SIZES:
            return None
        if (twin := self.twin(own.name, own.dtype)) is None:
            needs_scratch = own.name in policy.SCRATCH_ON_DEVICES
            return self.rule(own.name, own.key, "UNCHECKED", own, None) if needs_scratch else None
        if objection := self._objection(own, twin):
            return self.rule(own.name, own.key, "HOST", twin, twin) | {"objection": objection}
        if self._follows_its_pair(own) and not self._wraps_all:  # The doctor must see what stock Paddle would run.
            return self.rule(own.name, own.key, "HOST", twin, twin)
        return self.rule(own.name, own.key, "CHECKED", own, twin) if own.signature == twin.signature else None

    def _objection(self, own: Listed, twin: Listed) -> str:
        if own.signature == twin.signature or own.backend in _BUILT_IN:
            return policy.UNSAFE.get((own.backend, own.name), "")
        is_harmless = (own.backend, own.name) in policy.HARMLESS_SIGNATURES
        return "" if is_harmless else _OTHER_ARGUMENTS

    def _serves(self, backend: int, name: str, dtype: str) -> bool:
        """Return whether the device has a kernel that we let run, in that dtype or through float32."""
        dtypes = (dtype, "float32") if dtype in HALVES else (dtype,)
        own = (it for it in self._kernels[name] if it.key[0] == backend and it.dtype in dtypes)
        return any(not ((twin := self.twin(name, it.dtype)) and self._objection(it, twin)) for it in own)

    def _follows_its_pair(self, own: Listed) -> bool:
        """Return whether the other kernel of its pair runs on the CPU, and so must this one."""
        forward = own.name.removesuffix("_grad")
        if (saved := policy.SAVED.get(forward)) is None or own.backend in _BUILT_IN:
            return False
        if forward == own.name:  # The CPU's gradient can make its own saved tensors, unless they are random.
            return not saved.inputs and not self._serves(own.key[0], f"{forward}_grad", own.dtype)
        return not self._serves(own.key[0], forward, own.dtype)

    def _missing_on(self, backend: int, name: str) -> Iterator[Fields]:
        """Paddle sends a missing kernel to the CPU by itself, so we add one only where that would not do."""
        kernels = self._kernels[name]
        present = {it.dtype for it in kernels if it.key[0] == backend or it.backend == "CUSTOM"}
        wide = next((it for it in kernels if (it.key[:2], it.dtype) == ((backend, _ANY_LAYOUT), "float32")), None)
        forward = name.removesuffix("_grad")
        follows_the_device = (
            forward != name and forward in policy.SAVED and any(it.key[0] == backend for it in self._kernels[forward])
        )
        needs_our_fallback = name in policy.RANDOM or name in policy.FOR_VIEWS or follows_the_device
        for dtype in dict.fromkeys([*self._on_cpu[name], *HALVES]):
            if dtype in present or (twin := self.twin(name, dtype)) is None:
                continue
            key = backend, _ANY_LAYOUT, self.dtypes[dtype]
            wrapping = wide and dtype in HALVES and twin.dtype == "float32" and self._wrapping(wide)
            missing = {"is_missing": dtype not in self._on_cpu[name] or name in ("contiguous", "strided_copy")}
            if wide and wrapping and wrapping["route"] == "CHECKED":
                yield self.rule(name, key, "WIDENED", wide, wide) | missing
            elif needs_our_fallback or wrapping:
                yield self.rule(name, key, "HOST", twin, twin) | missing

    def rule(self, name: str, key: Key, route: str, declared: Listed, twin: Listed | None) -> Fields:
        assert declared.signature is not None
        input_count, is_on_cpu = (
            len(declared.signature[0]),
            twin is not None and key[0] == twin.key[0] and twin.backend == "CPU",
        )
        reference = twin and twin.dtype in _PRECISE and self._on_cpu[name].get(_PRECISE[twin.dtype])
        scratch = policy.SCRATCH | policy.SCRATCH_FOR_EMPTY_INPUTS | ({} if is_on_cpu else policy.SCRATCH_ON_DEVICES)
        fields = {
            "name": name,
            "key": key,
            "route": route,
            "declaration": declared.key,
            "fallback": twin and twin.key,
            "reference": reference.key if reference and reference.signature == declared.signature else None,
            "is_random": name in policy.RANDOM,
            "has_many_answers": name in policy.MANY_ANSWERS,
            "has_ties": name in policy.TIES,
            "is_optimizer": name in policy.OPTIMIZERS,
            "is_product": name in policy.PRODUCTS,
            "writes_into_view": name == "strided_copy",
            "uncompared": policy.UNCOMPARED.get(name, ()),
            "keeps_float32": policy.KEEPS_FLOAT32.get(name, ()),
            "scratch": policy.SCRATCH_BY_INPUT_COUNT.get((name, input_count), scratch.get(name, ())),
            "needed_scale": policy.NEEDED_SCALE.get(name, -1),
            "needs_scratch_only_if_empty": name in policy.SCRATCH_FOR_EMPTY_INPUTS,
            "most_values": policy.MOST_VALUES_OF_A_PRODUCT if name in policy.PRODUCTS else policy.MOST_VALUES,
            "reliable_sizes": policy.RELIABLE_SIZES.get(name, (0.0, sys.float_info.max)),
            "cut": next((cut for cut, names in policy.CUTS.items() if name in names), "NONE"),
        }
        return (
            fields
            if twin is None or route in ("WIDENED", "UNCHECKED")
            else fields | _pairing(name, input_count, is_on_cpu)
        )


def _pairing(name: str, input_count: int, is_on_cpu: bool) -> Fields:
    forward = name.removesuffix("_grad")
    if (saved := policy.SAVED.get(forward)) is None or is_on_cpu:
        return {}
    if forward == name:
        return {"pair": forward}

    def places(given: Iterable[int | None]) -> list[int]:
        return [-1 if it is None else it % input_count for it in given]

    return {
        "pair": forward,
        "pair_input": saved.like_x,
        "saved": {
            "forward": forward,
            "inputs": places(saved.inputs),
            "attributes": saved.attributes,
            "output_shapes": places(saved.output_shapes),
            "outputs": dict(zip(saved.outputs, places(saved.outputs.values()), strict=True)),
        },
    }
