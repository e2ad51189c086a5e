"""Which devices keep their tensors in host memory, where this backend's kernels can reach them."""

from __future__ import annotations

import normdispatch as nd
from normdispatch.kit import BUILT_IN_ACCELERATORS

_KNOWN_HOST_MEMORY = ("cpu", "custom_cpu")

_claimed: tuple[str, ...] = ()


def claimed_devices() -> tuple[str, ...]:
    """The devices that the user says are in host memory too."""
    return _claimed


def claim_devices(devices: tuple[str, ...]) -> None:
    global _claimed
    _claimed = devices


def refuse_device(device: str) -> nd.Refusal | None:
    if device in _KNOWN_HOST_MEMORY or device in _claimed:
        return None
    if device in BUILT_IN_ACCELERATORS:
        return nd.Refusal(f"runs on host memory, not on {device}, which NORMDISPATCH_CPU_DEVICES cannot name")
    return nd.Refusal(
        f"runs on host memory, not on {device}; if that device is synchronous and keeps its tensors there, "
        "name it in NORMDISPATCH_CPU_DEVICES or normdispatch_cpu.configure(devices=...)"
    )
