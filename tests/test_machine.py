"""Defaults stay within the machine's, the cgroups' and the launcher's limits, and waiting costs nothing."""

import os
import time

import pytest

from conformance.harness import assert_same_bits, run_steps
from noria.engine import machine
from noria.errors import NoriaError
from streamed_models import CPU, STEPS, load, slots, write_uneven_model

GIB = 1 << 30
V2 = {
    "proc/self/cgroup": "0::/jobs/ours\n",
    "proc/self/mountinfo": "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
}
V1 = {
    "proc/self/cgroup": "5:memory:/jobs/ours\n3:cpu,cpuacct:/jobs/ours\n1:name=systemd:/other\n",
    "proc/self/mountinfo": "31 25 0:27 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "32 25 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n",
}
# Docker without a cgroup namespace mounts the container's own group as the top.
V1_CONTAINER = {
    "proc/self/cgroup": "5:memory:/docker/abc\n",
    "proc/self/mountinfo": "31 25 0:27 /docker/abc /sys/fs/cgroup/my\\040memory ro - cgroup cgroup rw,memory\n",
}


@pytest.fixture
def mock_root(tmp_path, monkeypatch):
    """A machine with 16 GiB free and eight cores of two threads each. `groups` are files under /sys/fs/cgroup."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))

    def make(mounts=None, groups=None):
        files = {"proc/meminfo": f"MemTotal: {32 << 20} kB\nMemFree: 1024 kB\nMemAvailable: {16 << 20} kB\n"}
        for cpu in range(16):
            files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 8},{cpu % 8 + 8}\n"
        files |= (mounts or {}) | {f"sys/fs/cgroup/{name}": value for name, value in (groups or {}).items()}
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}")
        return tmp_path

    return make


MEMORY_CASES = {
    "no cgroups": (None, {}, 16),
    "v2 unlimited": (V2, {"jobs/ours/memory.max": "max\n", "jobs/ours/memory.current": GIB}, 16),
    "v2": (V2, {"jobs/ours/memory.max": 4 * GIB, "jobs/ours/memory.current": GIB}, 3),
    "v2 throttled": (V2, {"jobs/ours/memory.max": 8 * GIB, "jobs/ours/memory.high": 5 * GIB}, 5),
    "v2 above the machine": (V2, {"jobs/ours/memory.max": 64 * GIB}, 16),
    "v2 overdrawn": (V2, {"jobs/ours/memory.high": GIB, "jobs/ours/memory.current": 2 * GIB}, 0),
    "v2 parent": (V2, {"jobs/ours/memory.max": 8 * GIB, "jobs/memory.max": 9 * GIB, "jobs/memory.current": 7 * GIB}, 2),
    "v2 sibling": (V2, {"jobs/theirs/memory.max": GIB}, 16),
    "v2 page cache": (
        V2,
        {
            "jobs/ours/memory.max": 8 * GIB,
            "jobs/ours/memory.current": 8 * GIB,
            "jobs/ours/memory.stat": f"anon {GIB}\nshmem {GIB}\ninactive_file {4 * GIB}\nactive_file {2 * GIB}\n",
        },
        6,
    ),
    "v1 unlimited": (V1, {"memory/jobs/ours/memory.limit_in_bytes": 9223372036854771712}, 16),
    "v1 parent and page cache": (
        V1,
        {
            "memory/jobs/memory.limit_in_bytes": 6 * GIB,
            "memory/jobs/memory.usage_in_bytes": 5 * GIB,
            "memory/jobs/memory.stat": f"inactive_file 0\nactive_file 0\ntotal_inactive_file {4 * GIB}\n",
        },
        5,
    ),
    "v1 container": (V1_CONTAINER, {"my memory/memory.limit_in_bytes": 2 * GIB}, 2),
}
THREAD_CASES = {
    "no cgroups": (None, {}, 8),
    "v2 unlimited": (V2, {"jobs/ours/cpu.max": "max 100000\n"}, 8),
    "v2": (V2, {"jobs/ours/cpu.max": "350000 100000\n"}, 3),
    "v2 under one core": (V2, {"jobs/ours/cpu.max": "10000 100000\n"}, 1),
    "v2 parent": (V2, {"jobs/ours/cpu.max": "600000 100000\n", "jobs/cpu.max": "100000 50000\n"}, 2),
    "v1 unlimited": (V1, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 8),
    "v1": (V1, {"cpu,cpuacct/jobs/cpu.cfs_quota_us": 400000, "cpu,cpuacct/jobs/cpu.cfs_period_us": 100000}, 4),
}


@pytest.mark.parametrize(("mounts", "groups", "gibibytes"), MEMORY_CASES.values(), ids=MEMORY_CASES)
def test_available_memory(mock_root, mounts, groups, gibibytes):
    root = mock_root(mounts, groups)
    assert machine.available_memory(root=root) == gibibytes * GIB
    assert machine.available_memory(4, root) == gibibytes * GIB // 4


@pytest.mark.parametrize(("mounts", "groups", "threads"), THREAD_CASES.values(), ids=THREAD_CASES)
def test_default_threads(mock_root, mounts, groups, threads):
    root = mock_root(mounts, groups)
    assert machine.default_threads(root=root) == threads
    assert machine.default_threads(2, 2, root) == max(threads // 2, 1)


def test_affinity_counts_physical_cores(mock_root, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 1, 2})
    assert machine.default_threads(root=mock_root()) == 3
    assert machine.usable_cpus(mock_root()) == 4


def test_ranks_that_are_bound_apart_keep_their_cores_but_share_a_quota(mock_root):
    assert machine.default_threads(2, 1, mock_root()) == 8
    assert machine.default_threads(2, 1, mock_root(V2, {"jobs/cpu.max": "600000 100000\n"})) == 3


def test_unknown_free_memory_asks_for_the_option(tmp_path):
    with pytest.raises(NoriaError, match="--memory"):
        machine.available_memory(root=tmp_path)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return load(write_uneven_model(tmp_path_factory.mktemp("machine") / "uneven.gguf"))


def test_far_more_threads_than_cores_give_the_same_logits(program):
    assert_same_bits(CPU.run(program, STEPS, threads=64, **slots(program, 6)), CPU.run(program, STEPS))


def test_an_idle_model_puts_every_thread_to_sleep(program):
    with CPU.open(program, STEPS, threads=4, **slots(program, 6)) as runtime:
        run_steps(runtime, STEPS)
        for _ in range(100):
            before = time.process_time()
            time.sleep(0.2)
            if time.process_time() - before < 0.002:
                return
    pytest.fail("a thread kept running")
