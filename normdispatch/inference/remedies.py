"""What can be left out of a predictor, and the Config calls that leave it out."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from normdispatch.inference import passes
from normdispatch.inference.configs import Call, calls_on
from normdispatch.inference.program import Program

PASS, CUSTOM_PASS, KERNEL, OP, ALL = "pass", "custom pass", "oneDNN kernel", "oneDNN op", "all"


class Remedy(NamedTuple):
    kind: str
    name: str

    def __str__(self) -> str:
        return self.name if self.kind == ALL else f"the {self.kind} {self.name}"


Cure = tuple[Remedy, ...]
ONEDNN, OPTIMISATION = Remedy(ALL, "oneDNN"), Remedy(ALL, "all optimising passes")
PLAIN: Cure = ONEDNN, OPTIMISATION


class Remedies:
    """`stages` has those that apply to one predictor. Those that cost it the least speed come first."""

    def __init__(self, config: Any, program: Program, onednn_kernels: Sequence[str]) -> None:
        calls = dict(calls_on(config) or ())
        custom: tuple[Any, ...] = calls.get("enable_custom_passes") or ([],)
        self._custom_passes, self._custom_options = custom[0], custom[1:]
        chosen = calls.get("set_mkldnn_op", calls.get("set_onednn_op", [()]))[0]
        self._onednn_ops = {"feed", *(chosen or program.op_types)}  # An empty set would stand for all.
        if program.is_json or config.new_ir_enabled():
            fusing, general = list(passes.FUSING), list(passes.GENERAL)
            kernels = [Remedy(KERNEL, it) for it in onednn_kernels]
        else:
            fusing, general = config.pass_builder().all_passes(), []
            kernels = [Remedy(OP, it) for it in sorted(self._onednn_ops - {"feed", "fetch"})]
        # A later pass builds on the earlier ones, so less is lost with it.
        narrow = [Remedy(PASS, it) for it in dict.fromkeys(fusing[::-1]) if it not in (*passes.PLACING, *passes.NEEDED)]
        narrow += [Remedy(CUSTOM_PASS, it) for it in self._custom_passes]
        self.stages = [[*narrow, *kernels], [Remedy(PASS, it) for it in (*general, *passes.PLACING)], list(PLAIN)]

    def __contains__(self, remedy: Remedy) -> bool:
        return any(remedy in it for it in self.stages)

    def suspects(self, fault: str) -> list[Remedy]:
        names = {name for text, known in passes.SUSPECTS.items() if text in fault for name in known}
        return [it for it in self.stages[0] if it.name in names]

    def config_calls(self, cure: Collection[Remedy]) -> list[Call]:
        """They do all of a cure but leave out a oneDNN kernel, for which the new IR has no call."""
        calls = [Call("delete_pass", (it,)) for it in names_of(PASS, cure)]
        if left_out := names_of(CUSTOM_PASS, cure):
            kept = [it for it in self._custom_passes if it not in left_out]
            calls.append(Call("enable_custom_passes", (kept, *self._custom_options)))
        if left_out := names_of(OP, cure):
            calls.append(Call("set_mkldnn_op", (self._onednn_ops.difference(left_out),)))
        if ONEDNN in cure:
            calls.append(Call("disable_mkldnn", ()))
        if OPTIMISATION in cure:
            calls += [Call("switch_ir_optim", (False,)), Call("enable_custom_passes", ([], True))]
            calls += [Call("delete_pass", (it,)) for it in passes.GENERAL]
        return calls

    def as_source(self, cure: Cure) -> str:
        """Return Python that does what the cure does. It is empty if a Config cannot."""

        def spelt(value: object) -> str:
            return f"{{{ascii(sorted(value))[1:-1]}}}" if isinstance(value, set) else ascii(value)

        calls = [] if names_of(KERNEL, cure) else self.config_calls(cure)
        return "; ".join(f"config.{it.name}({', '.join(map(spelt, it.arguments))})" for it in calls)


def names_of(kind: str, cure: Collection[Remedy]) -> list[str]:
    return [it.name for it in cure if it.kind == kind]
