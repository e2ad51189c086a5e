"""What each vendor supports, from the entries: `python -m normdispatch_vendor.support_table`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ._entry import Entry, Vendor
from .devices import VENDORS

_SHORT_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}


def markdown(vendors: Sequence[Vendor] = VENDORS) -> str:
    """Each refusal is spelled out once, and the table cites its number."""
    rows = [(vendor, group) for vendor in vendors for group in _by_kernel(vendor)]
    reasons = dict.fromkeys(reason for _, group in rows for reason in _reasons(group))
    numbers = {reason: number for number, reason in enumerate(reasons, 1)}
    devices = ([f"`{vendor.device}`", vendor.title, vendor.tested_on] for vendor in vendors)
    kernels = ([_label(vendor), *_cells(group, numbers)] for vendor, group in rows)
    blocks = [
        _table(["Device", "Vendor", "Has run on"], devices),
        _table(["Device", "Op", "Kernel", "Dtypes", "Gradient", "Features", "Refusals"], kernels),
        [f"{number}. {reason[0].upper()}{reason[1:]}." for reason, number in numbers.items()],
    ]
    return "\n\n".join("\n".join(block) for block in blocks)


def _label(vendor: Vendor) -> str:
    return f"`{vendor.device}`{' (ROCm)' * vendor.is_rocm}"


def _by_kernel(vendor: Vendor) -> Iterable[list[Entry]]:
    """Batch norm's steps share a kernel, and so a row."""
    groups: dict[str, list[Entry]] = {}
    for entry in (*vendor.entries, *vendor.stock):
        groups.setdefault(entry.name, []).append(entry)
    return groups.values()


def _reasons(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(str(limit) for entry in entries for limit in entry.limits))


def _cells(group: Sequence[Entry], numbers: dict[str, int]) -> list[str]:
    first = group[0]
    op = first.op.partition(".")[0]
    usable = [entry for entry in group if not any(limit.refuses_all for limit in entry.limits)]
    refusals = "; ".join(_refusals(group, numbers))
    if not usable:
        return [f"`{op}`", f"`{first.name}`", "never called", "", "", refusals]
    steps = ", ".join(map(_step, usable))
    features = dict.fromkeys(feature for entry in usable for feature in entry.features)
    return [
        f"`{op}`: {steps}" if steps else f"`{op}`",
        f"`{first.name}`",
        " ".join(_SHORT_DTYPES[dtype] for dtype in first.dtypes),
        "own" if any(entry.has_gradient for entry in usable) else "composed",
        " ".join(f"`{feature}`" for feature in features),
        refusals,
    ]


def _step(entry: Entry) -> str:
    return entry.op.partition(".")[2]


def _refusals(group: Sequence[Entry], numbers: dict[str, int]) -> Iterator[str]:
    """List the limits that all steps share, and then each step's own."""
    cited = {_step(entry): {numbers[reason] for reason in _reasons([entry])} for entry in group}
    shared = set.intersection(*cited.values())
    for prefix, own in [("", shared), *((f"{step}: ", its - shared) for step, its in cited.items())]:
        if own:
            yield prefix + ", ".join(map(str, sorted(own)))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return [lines[0], "|---" * len(header) + "|", *lines[1:]]


if __name__ == "__main__":
    print(markdown())
