"""The limits around a process, on a made-up /proc and /sys."""

import pytest
import torch

from gradaudit.tape.memory import spare
from gradaudit.tape.memory.spare import spare_memory

HOST, KIB = torch.device("cpu"), 1024


@pytest.fixture
def write(tmp_path, monkeypatch):
    """A host with 1,000 kB free, and a process that is 50 kB below its peak."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    monkeypatch.setattr(spare, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(spare, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(spare, "address_limits", dict)
    for name in spare._RANKS_ON_HOST:
        monkeypatch.delenv(name, raising=False)
    write("proc/meminfo", "MemTotal: 4000 kB\nMemAvailable: 1000 kB\n")
    write("proc/self/status", "VmPeak: 930 kB\nVmSize: 900 kB\nVmHWM: 150 kB\nVmRSS: 100 kB\n")
    return write


def test_the_runs_own_peak_is_left_free(write):
    assert (spare.free_memory(HOST), spare_memory(HOST)) == (1000 * KIB, 950 * KIB)


@pytest.mark.parametrize("variable", spare._RANKS_ON_HOST)
def test_ranks_share_the_host(write, variable, monkeypatch):
    monkeypatch.setenv(variable, "4")
    assert spare_memory(HOST) == 200 * KIB


def test_the_tightest_cgroup_counts_and_its_file_cache_is_free(write):
    write("proc/self/cgroup", "0::/job/task\n")
    write("cgroup/job/task/memory.max", "max\n")
    write("cgroup/job/task/memory.current", "1\n")
    write("cgroup/job/memory.max", f"{500 * KIB}\n")
    write("cgroup/job/memory.current", f"{400 * KIB}\n")
    write("cgroup/job/memory.stat", f"anon 7\ninactive_file {30 * KIB}\n")
    assert spare.free_memory(HOST) == 130 * KIB


def test_a_container_of_version_1_sees_its_group_as_the_root(write):
    write("proc/self/cgroup", "3:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n")
    write("cgroup/memory/memory.limit_in_bytes", f"{300 * KIB}\n")
    write("cgroup/memory/memory.usage_in_bytes", f"{100 * KIB}\n")
    assert spare.free_memory(HOST) == 200 * KIB


def test_a_limit_on_addresses(write, monkeypatch):
    monkeypatch.setattr(spare, "address_limits", lambda: {"VmSize": 1000 * KIB})
    assert (spare.free_memory(HOST), spare_memory(HOST)) == (100 * KIB, 70 * KIB)
