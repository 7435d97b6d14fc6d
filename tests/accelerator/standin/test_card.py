"""The stand-in's memory is counted, and runs out."""

import gc

import pytest
import torch
from torch import accelerator

from tests import standin

pytestmark = pytest.mark.standin


@pytest.fixture
def used():
    """The bytes that earlier tests still hold."""
    gc.collect()
    accelerator.reset_peak_memory_stats()
    return accelerator.memory_allocated()


def allocate(size):
    return torch.empty(size, dtype=torch.uint8)


def test_allocated_and_peak_bytes(used):
    x = allocate(1000)
    x.neg()  # a kernel's result counts too
    accelerator.empty_cache()
    assert accelerator.memory_allocated() == accelerator.memory_reserved() == used + 1000
    assert accelerator.max_memory_allocated() == accelerator.max_memory_reserved() == used + 2000
    del x
    accelerator.reset_peak_memory_stats()
    assert accelerator.memory_stats()["allocated_bytes.all.peak"] == used


def test_a_storage_can_be_resized(used):
    x = torch.arange(100, dtype=torch.uint8)
    x.untyped_storage().resize_(300)
    assert accelerator.memory_allocated() == used + 300
    assert x.tolist() == list(range(100))
    x.untyped_storage().resize_(0)
    assert accelerator.memory_allocated() == used


def test_a_full_card_raises_its_backends_error(used, device):
    before = accelerator.get_memory_info()
    with standin.card(used + 1000):
        x = allocate(600)
        assert accelerator.get_memory_info() == (400, used + 1000)
        for too_much in (x.neg, x.clone, lambda: allocate(2**60)):
            with pytest.raises(RuntimeError, match="out of memory") as raised:
                too_much()
            assert raised.type is (torch.OutOfMemoryError if device == "cuda" else RuntimeError)
        allocate(400)
    assert accelerator.get_memory_info() == (before[0] - 600, before[1])


def test_a_process_can_be_held_to_a_fraction_of_the_card(used, device):
    with standin.card(2 * (used + 1000)):
        torch.get_device_module(device).set_per_process_memory_fraction(0.5)
        allocate(1000)
        with pytest.raises(RuntimeError, match="out of memory"):
            allocate(1001)
    allocate(1001)


@pytest.mark.standin("cuda")
def test_torch_cuda_gives_the_same_figures(used):
    allocate(1000)
    assert torch.cuda.memory_stats() == accelerator.memory_stats()
    assert torch.cuda.max_memory_allocated() == used + 1000
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated("cuda") == torch.cuda.memory_allocated(0) == used
    with standin.card(used + 500):
        assert torch.cuda.mem_get_info() == (500, used + 500)
        assert torch.cuda.get_device_properties(0).total_memory == used + 500
        assert torch.cuda.get_per_process_memory_fraction() == 1


@pytest.mark.standin("mps")
def test_torch_mps_gives_the_same_figures(used):
    with standin.card(used + 500):
        assert torch.mps.current_allocated_memory() == torch.mps.driver_allocated_memory() == used
        assert torch.mps.recommended_max_memory() == used + 500
