"""The memory and the cores that this process may use. `root` is where /proc and /sys are found."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from noria.errors import NoriaError

ROOT = Path("/")


def _read(path: Path) -> str:
    """A kernel file, or nothing: which ones exist depends on the kernel and on the enabled controllers."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and -1, which mean no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+):?\s+(\d+)", _read(path))}


def _unescape(mount_field: str) -> PurePosixPath:
    return PurePosixPath(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), mount_field))


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's groups and all their visible ancestors, in cgroups v1 and v2."""
    memberships = re.findall(r"(?m)^\d+:([^:]*):(.*)$", _read(root / "proc/self/cgroup"))
    groups = {name: PurePosixPath(path) for names, path in memberships for name in names.split(",")}
    mounts = re.findall(r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", _read(root / "proc/self/mountinfo"))
    for mounted_group, mount_point, version, options in mounts:
        group = groups.get("" if version == "cgroup2" else controller)
        if group is None or (version == "cgroup" and controller not in options.split(",")):
            continue
        top = _unescape(mounted_group)
        below = group.relative_to(top) if group.is_relative_to(top) and ".." not in group.parts else PurePosixPath()
        for level in (below, *below.parents):
            yield root / _unescape(mount_point).relative_to("/") / level


def _cgroup_free_bytes(folder: Path) -> Iterator[int]:
    stat = _table(folder / "memory.stat")
    # Usage includes page cache, which the kernel drops on demand. In v1 only the totals count child groups.
    page_cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    usage = sum(_numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes"))
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        for limit in _numbers(folder / name):
            yield max(limit - max(usage - page_cache, 0), 0)


def _cgroup_cores(folder: Path) -> Iterator[int]:
    quota = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us") + _numbers(
        folder / "cpu.cfs_period_us"
    )
    if len(quota) == 2:
        # Rounded down: a team that is throttled stalls at every barrier.
        yield math.floor(quota[0] / quota[1])


def _quota(root: Path) -> float:
    return min((count for folder in _cgroup_folders(root, "cpu") for count in _cgroup_cores(folder)), default=math.inf)


def available_memory(ranks: int = 1, root: Path = ROOT) -> int:
    """The bytes that this whole process, one of `ranks` on its host, can occupy without swapping or being killed."""
    free_kib = _table(root / "proc/meminfo").get("MemAvailable")
    if free_kib is None:
        raise NoriaError("cannot tell how much memory is free from /proc/meminfo; give --memory")
    limits = [free for folder in _cgroup_folders(root, "memory") for free in _cgroup_free_bytes(folder)]
    already_held = 1024 * _table(root / "proc/self/status").get("RssAnon", 0)
    return min([1024 * free_kib, *limits]) // ranks + already_held


def usable_cpus(root: Path = ROOT) -> int:
    """The logical processors that affinity and quotas allow. More threads than this only wait for each other."""
    return int(max(min(len(os.sched_getaffinity(0)), _quota(root)), 1))


def default_threads(ranks: int = 1, ranks_on_these_cores: int = 1, root: Path = ROOT) -> int:
    """One thread for each usable physical core, as the share of one of a host's `ranks`."""
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)}
    return int(max(min(len(cores) / ranks_on_these_cores, _quota(root) / ranks), 1))


def resident_bytes() -> tuple[int, int]:
    """This process's resident memory, now and at its peak."""
    status = _read(ROOT / "proc/self/status")
    now, peak = (int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024 for field in ("VmRSS", "VmHWM"))
    return now, peak
