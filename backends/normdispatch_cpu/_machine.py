"""What Linux tells of this process's caches and cgroups. Elsewhere there are no such files, and nothing is found."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")

# A virtual machine may report the whole socket's cache, most of which its neighbours fill.
_MOST_SHARED_CACHE_PER_CPU = 16 << 20

# A limit's file and that of the usage it applies to, in cgroups of version 2 and of version 1.
_MEMORY_FILES = {
    "memory.max": "memory.current",
    "memory.high": "memory.current",
    "memory.limit_in_bytes": "memory.usage_in_bytes",
}
_UNLIMITED = 1 << 62  # Version 1 writes a number above this for no limit.


def cache_sizes(folder: Path = _CACHES) -> dict[int, int]:
    """Return the bytes of data cache that a process can count on, by level."""
    sizes = {}
    for cache in folder.glob("index*"):
        level, kib = _read(cache / "level"), _read(cache / "size").removesuffix("K")
        if level.isdecimal() and kib.isdecimal() and int(kib) > 0 and _read(cache / "type") != "Instruction":
            cpus = int("0" + _read(cache / "shared_cpu_map").replace(",", ""), 16).bit_count()
            sizes[int(level)] = min(int(kib) << 10, max(cpus, 1) * _MOST_SHARED_CACHE_PER_CPU)
    return sizes


def cpu_quota(membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> float:
    """Return the tightest CPU quota, in cores, of this process's cgroup and its ancestors, or infinity."""
    quota = float("inf")
    for group in _cgroups("cpu", membership, mount):
        fields = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        runtime, _, period = fields.partition(" ")
        if runtime.isdecimal() and period.isdecimal() and int(period) > 0:
            quota = min(quota, int(runtime) / int(period))
    return quota


def memory_caps(membership: Path = _MEMBERSHIP, mount: Path = _MOUNT) -> list[tuple[str, str, str]]:
    """Return the files of the limit, the usage and the statistics, for each memory limit on this process's cgroups."""
    return [
        (str(group / limit), str(group / usage), str(group / "memory.stat"))
        for group in _cgroups("memory", membership, mount)
        for limit, usage in _MEMORY_FILES.items()
        if (value := _read(group / limit)).isdecimal() and int(value) < _UNLIMITED
    ]


def _cgroups(controller: str, membership: Path, mount: Path) -> Iterator[Path]:
    for line in _read(membership).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        root = mount / controller if controllers else mount  # version 2 names no controllers
        group = Path(path.lstrip("/"))
        yield from (root / ancestor for ancestor in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
