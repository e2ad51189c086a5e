"""What the doctor says that it did not compare, and why it does not advise a setting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from normdispatch.diagnostics.cure import VIEW_KERNELS, Kernels
from normdispatch.diagnostics.records import RANDOM_VALUES
from normdispatch.diagnostics.run import Run
from normdispatch.errors import STRIDE_FLAG
from normdispatch.table.policy import MOST_VALUES_ALWAYS_WATCHED

INTERRUPTED = "The doctor was interrupted. There may be more faults, and those above are not confirmed."
WITHOUT_STRIDES = f"Strided kernels, after their first fault. All other runs had {STRIDE_FLAG}=0."
LARGE_REPEATS = (
    f"Some repeats of calls with over {MOST_VALUES_ALWAYS_WATCHED:,} values. "
    "NORMDISPATCH_VERIFY=always compares them all."
)
CPUS_OWN = "The values of the CPU's float32, float64 and integer kernels, which are the reference for all others."
WITHOUT_A_TWIN = "Kernels that the CPU lacks, and those that work on strides directly."
UNUSED = "Kernels, dtypes and shapes that these runs did not use."


def halving(why: str) -> str:
    return f"Single calls: {why}, so whole runs were compared."


def on_custom_ops(run: Run) -> str:
    called = f" The script called {', '.join(run.custom_ops)}." if run.custom_ops else ""
    return f"Custom ops, which stay on the device in every run.{called}"


def on_kernels(kernels: Kernels, traced: Run, random: Sequence[str], compared: Sequence[str]) -> Iterator[str]:
    used = kernels.groups_of(traced.launches or kernels.groups)
    left = [it for it in used if it not in (*random, *compared, *VIEW_KERNELS)]
    groups = {
        RANDOM_VALUES: [it for it in used if it in random],
        "The kernels that views need, which stay on the device in every run": kernels.groups_of(VIEW_KERNELS),
        "Kernels that cannot be moved to the CPU, or that you had listed": left,
    }
    for title, names in groups.items():
        if names:
            yield f"{title}: {', '.join(map(kernels.name, names))}."
    yield on_custom_ops(traced)
    yield UNUSED


def listing_random(entries: Sequence[str]) -> str:
    return (
        f"Putting {', '.join(entries)} on the black list avoids the fault, but it is no cure: a random kernel on the "
        "CPU draws other numbers under recompute, which makes gradients wrong."
    )


def listing_fails(entries: Sequence[str]) -> str:
    return f"With {', '.join(entries)} on the black list, and without normdispatch, the script gave other results."


def listing_in_place(entries: Sequence[str]) -> str:
    return (
        f"The script calls {', '.join(entries)} in place. On the black list, such a kernel's write would not reach the "
        "tensor's views, so these were not moved to the CPU."
    )


def own_list(variable: str) -> str:
    return f"The script or a library sets {variable} itself, which may override an export. Put the advised value there."
