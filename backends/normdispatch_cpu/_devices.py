"""Which devices keep their tensors in host memory, where this backend's kernels can reach them."""

from __future__ import annotations

from collections.abc import Iterable

import normdispatch as nd

_KNOWN_HOST_MEMORY = ("cpu", "custom_cpu")
_BUILT_IN_ACCELERATORS = ("gpu", "gpu_pinned", "cuda", "dcu", "xpu", "xpu_pinned", "ipu")

_claimed: tuple[str, ...] = ()


def claimed_devices() -> tuple[str, ...]:
    """The devices that the user says are in host memory too."""
    return _claimed


def claim_devices(devices: tuple[str, ...]) -> None:
    global _claimed
    _claimed = devices


def checked_devices(value: object, source: str) -> tuple[str, ...]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    texts = [item for item in items if isinstance(item, str)]
    if len(texts) != len(items):
        raise TypeError(f"{source} takes device names, not {value!r}")
    names = [name for part in ",".join(texts).split(",") if (name := part.strip().lower())]
    for name in names:
        device, colon, _ = name.partition(":")
        if device in _BUILT_IN_ACCELERATORS:
            raise nd.SettingError(
                f"{source}: {device} is an accelerator, not host memory; only a plug-in device can be named"
            )
        if colon:
            raise nd.SettingError(f"{source} takes device types without a card: {device!r}, not {name!r}")
    return tuple(dict.fromkeys(names))


def refuse_device(device: str) -> nd.Refusal | None:
    if device in _KNOWN_HOST_MEMORY or device in _claimed:
        return None
    if device in _BUILT_IN_ACCELERATORS:
        return nd.Refusal(f"runs on host memory, not on {device}, which NORMDISPATCH_CPU_DEVICES cannot name")
    return nd.Refusal(
        f"runs on host memory, not on {device}; if that device is synchronous and keeps its tensors there, "
        "name it in NORMDISPATCH_CPU_DEVICES or normdispatch_cpu.configure(devices=...)"
    )
