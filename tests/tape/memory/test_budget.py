import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import Geometry, same_bits
from gradaudit.tape.memory import heap, spare, spill
from gradaudit.tape.memory.budget import (
    BYTES_BEFORE_MEASURING,
    PARTS_OF_A_BUDGET,
    SMALLEST_SPILLED_BYTES,
    MemoryBudget,
)
from gradaudit.tape.memory.spill import DiskFullError
from gradaudit.tape.memory.store import TensorStore

LAYOUTS = {
    "dense": lambda: torch.randn(6, 5),
    "transposed": lambda: torch.randn(6, 5).T,
    "with gaps": lambda: torch.randn(6, 5)[1::2, 1:],
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "repeated": lambda: torch.randn(5).expand(4, 5),
    "conjugated": lambda: torch.randn(5, dtype=torch.complex64).conj(),
    "bfloat16": lambda: torch.tensor([-0.0, torch.nan, torch.inf], dtype=torch.bfloat16),
    "bool": lambda: torch.randn(7) > 0,
    "scalar": lambda: torch.randn(()),
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_spilled_copy_keeps_the_bits_that_it_was_given(name, everything_spilled):
    tensor = LAYOUTS[name]()
    expected, stored = tensor.clone(), MemoryBudget().copy(tensor)
    assert stored.is_spilled and stored.matches(tensor)
    tensor.untyped_storage().fill_(1)
    assert not stored.matches(tensor)
    assert same_bits(stored.load(), expected) and stored.load().stride() == expected.stride()


@pytest.mark.needs_room
def test_the_oldest_are_spilled_first():
    size = SMALLEST_SPILLED_BYTES
    budget = MemoryBudget(4 * size * PARTS_OF_A_BUDGET)
    copies = [budget.copy(torch.full((size,), n, dtype=torch.uint8)) for n in range(10)]
    assert [copy.is_spilled for copy in copies] == [True] * 6 + [False] * 4
    assert [copy.load()[0] for copy in copies] == list(range(10))
    assert sum(not copy.is_spilled for copy in copies) == 4


@pytest.mark.needs_room
def test_a_long_tape_returns_holes_less_often_but_within_its_budget(monkeypatch):
    size = SMALLEST_SPILLED_BYTES
    capacity = 16 * size
    holes = [0]  # the bytes between one return and the next
    monkeypatch.setattr(heap, "return_holes", lambda: holes.append(0))
    monkeypatch.setattr(spare, "resident_memory", lambda: holes[-1])
    monkeypatch.setattr(thresholds, "LEAST_TRIMMED", size)
    monkeypatch.setattr(thresholds, "BYTES_BETWEEN_MEASUREMENTS", 0)
    monkeypatch.setattr("gradaudit.tape.memory.budget.SPILLED_FOR_A_BYTE_OF_HOLES", 16)
    store = TensorStore(MemoryBudget(capacity * PARTS_OF_A_BUDGET))
    for _ in range(1000):
        store.copy(torch.zeros(size, dtype=torch.uint8))
        if store.budget.is_spilling:
            holes[-1] += size
    assert holes[1] < capacity // 2
    assert capacity <= holes[-2] <= max(holes) < 1.25 * capacity


@pytest.mark.needs_room
@pytest.mark.parametrize("limit", [None, 2**30])
def test_only_the_default_budget_keeps_a_little_before_it_asks_what_is_free(limit, monkeypatch):
    monkeypatch.setattr(spare, "spare_memory", lambda device: 0)
    budget = MemoryBudget(limit)
    half = torch.zeros(BYTES_BEFORE_MEASURING // 2, dtype=torch.uint8, device="cpu")
    copies = [budget.copy(half), budget.copy(half)]
    assert [copy.is_spilled for copy in copies] == [limit is not None] * 2
    copies.append(budget.copy(half))
    assert all(copy.is_spilled for copy in copies)


def test_a_view_lets_go_with_the_tensor_that_it_shows():
    store, tensor = TensorStore(), torch.randn(64, 64)
    window = store.window(store.copy(tensor), Geometry.of(tensor[3:, 5]))
    memory = torch.multiprocessing.reductions.StorageWeakRef(window.load().untyped_storage())
    store.budget.spill_all()
    assert memory.expired() and torch.equal(window.load(), tensor[3:, 5])


def test_a_difference_in_the_last_part_of_a_large_tensor_is_seen(everything_spilled, monkeypatch):
    monkeypatch.setattr("gradaudit.tape.memory.handles.BYTES_AT_ONCE", 16)
    tensor = torch.randn(11)
    stored = MemoryBudget().copy(tensor)
    tensor[-1] += 1
    assert not stored.matches(tensor)


def test_the_run_keeps_half_of_the_disk_and_freed_space_is_used_again(
    everything_spilled, monkeypatch
):
    usage = spill.shutil.disk_usage(".")._replace(free=4000)
    monkeypatch.setattr(spill.shutil, "disk_usage", lambda _: usage)
    budget, tensor = MemoryBudget(), torch.randn(250)
    first, second = budget.copy(tensor), budget.copy(-tensor)
    with pytest.raises(DiskFullError, match="left to the run"):
        budget.copy(tensor)
    first.free()
    assert budget.copy(2 * tensor).matches(2 * tensor) and second.matches(-tensor)


def open_files_in(folder, process="self"):
    links = [link for link in Path(f"/proc/{process}/fd").iterdir() if link.is_symlink()]
    return [link for link in links if str(link.readlink()).startswith(str(folder))]


@on_linux
def test_the_file_has_no_name_and_goes_with_its_last_tensor(
    everything_spilled, tmp_path, monkeypatch
):
    monkeypatch.setattr(spill.tempfile, "tempdir", str(tmp_path))
    store = TensorStore()
    store.copy(torch.randn(8))
    assert len(open_files_in(tmp_path)) == 1 and not list(tmp_path.iterdir())
    store.release()
    assert not open_files_in(tmp_path)


SPILLS_AND_FORKS = """
import os, sys, torch
from gradaudit.tape.memory.budget import MemoryBudget
tensor = torch.arange(5000.0)
stored = MemoryBudget(1).copy(tensor)
if os.fork() == 0:  # as a data loader's worker does, it drops what it inherited
    stored.free()
    os._exit(0)
os.wait()
print(stored.is_spilled and stored.matches(tensor), flush=True)
sys.stdin.read()
"""


@on_linux
def test_a_fork_spoils_nothing_and_a_killed_process_leaves_nothing(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", SPILLS_AND_FORKS],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline() == "True\n"
        assert len(open_files_in(tmp_path, process.pid)) == 1
        process.send_signal(signal.SIGKILL)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
