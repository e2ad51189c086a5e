"""A model with its Config, from which Paddle's predictors are built: the user's own, and those of our trials."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from paddle.base import core

from normdispatch.inference.comparison import Outputs
from normdispatch.inference.configs import Config, calls_on
from normdispatch.inference.files import ModelFiles
from normdispatch.inference.inputs import Inputs
from normdispatch.inference.program import Program, read_program
from normdispatch.inference.remedies import KERNEL, Cure, Remedies, names_of
from normdispatch.table.entries import table
from normdispatch.table.policy import RANDOM

create_stock_predictor = core.create_predictor

# A kernel that one model leaves out is hidden from all while that one is built. A first run looks kernels up too.
choosing_kernels: Any = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=choosing_kernels._at_fork_reinit)

_PRECISIONS = {Config.Precision.Half: "float16", Config.Precision.Bfloat16: "bfloat16", Config.Precision.Int8: "int8"}


class Model:
    def __init__(self, config: Any) -> None:
        self.config, self.files = Config(config), ModelFiles(config)

    @functools.cached_property
    def program(self) -> Program:
        return read_program(self.files.program)

    @functools.cached_property
    def remedies(self) -> Remedies:
        kernels = table()
        return Remedies(self.config, self.program, () if isinstance(kernels, str) else kernels.optional_onednn_kernels)

    @property
    def is_random(self) -> bool:
        return any(it in RANDOM or "random" in it for it in self.program.op_types - {"dropout", "rnn"})

    @property
    def narrow_dtypes(self) -> set[str]:
        """These are the reduced precisions that the user has chosen, in the model or in its Config."""
        arguments = (it for call in calls_on(self.config) or () for it in call.arguments)
        chosen = {_PRECISIONS.get(it, "") for it in arguments if isinstance(it, Config.Precision)}
        chosen.add("bfloat16" if "cpu_bfloat16_pass" in self.config.pass_builder().all_passes() else "")
        chosen.add("int8" if self.config.mkldnn_int8_enabled() else "")
        return (chosen | self.program.narrow_dtypes) - {""}

    @contextlib.contextmanager
    def building(self, cure: Cure) -> Iterator[None]:
        hidden, kernels = names_of(KERNEL, cure), table()
        with choosing_kernels, contextlib.ExitStack() as stack:
            if hidden and not isinstance(kernels, str):
                stack.enter_context(kernels.without_onednn_kernels(hidden))
            yield

    def build(self, cure: Cure, count: int = 1, is_trial: bool = False) -> list[Any]:
        """Return a predictor and its clones. Those read the program again, so they are made while it is at hand."""
        config = Config(self.config)
        if cure:
            config.use_optimized_model(False)  # What stock Paddle has saved has the fault in it.
            for name, arguments in self.remedies.config_calls(cure):
                getattr(config, name)(*arguments)
        if is_trial:
            config.enable_save_optim_model(False)
            config.disable_glog_info()
        with self.files.loaded_by(config), self.building(cure):
            first = create_stock_predictor(config)
            return [first, *(first.clone() for _ in range(count - 1))]

    def trial(self, cure: Cure, runs: Sequence[Inputs]) -> list[Outputs]:
        """Each trial frees its predictor, so that the weights are never held more than twice."""
        generator, results = core.default_cpu_generator(), []
        state = generator.get_state()
        try:
            (predictor,) = self.build(cure, is_trial=True)
            for inputs in runs:
                for name, given in inputs.items():
                    given.feed(predictor.get_input_handle(name))
                with choosing_kernels:
                    predictor.run()
                results.append([predictor.get_output_handle(it).copy_to_cpu() for it in predictor.get_output_names()])
        finally:
            if self.is_random:  # Doing so for others would only repeat the draws of other threads.
                generator.set_state(state)
        return list(results)
