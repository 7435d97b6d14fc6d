"""The stand-in behaves as a second device, and counts what it does."""

import copy
import io
import os
import threading

import pytest
import torch
from torch import nn

from tests import standin

pytestmark = pytest.mark.standin


def test_tensors_are_plain_tensors_on_the_device(device):
    x = torch.arange(3.0)
    assert type(x) is torch.Tensor
    assert x.device == torch.device(device, 0)
    assert (x @ x).item() == 5


def test_host_scalars_and_host_indices_are_taken():
    x = torch.arange(3.0)
    assert (x + torch.tensor(1.0, device="cpu")).tolist() == [1, 2, 3]
    assert x[torch.tensor([2, 0], device="cpu")].tolist() == [2, 0]


def test_other_mixtures_of_devices_are_refused():
    x, host = torch.ones(3), torch.ones(3, device="cpu")
    with pytest.raises(RuntimeError, match="same device"):
        x + host
    with pytest.raises(RuntimeError, match="same device"):
        nn.functional.layer_norm(x, (3,), host)
    with pytest.raises(RuntimeError, match="same device"):
        host[x.long()]
    with pytest.raises(TypeError, match="to numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(2, generator=torch.Generator("cpu"))


@pytest.mark.standin("mps")
def test_mps_refuses_float64():
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2).double()
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2).sum(dtype=torch.float64)
    assert torch.float64 not in torch.accelerator.get_device_capability()["supported_dtypes"]


def test_out_arguments_are_resized_and_overlap_is_seen():
    out = torch.empty(0)
    assert torch.add(torch.ones(3), 1, out=out) is out
    assert out.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="single memory location"):
        out[1:].add_(out[:-1])


def test_the_device_has_its_own_random_numbers(device):
    torch.manual_seed(1)
    host_state = torch.get_rng_state()
    device_state = torch.get_device_module(device).get_rng_state()
    first = torch.rand(3)
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(first.cpu(), torch.rand(3, device="cpu"))
    assert not torch.equal(first, torch.rand(3))

    torch.get_device_module(device).set_rng_state(device_state)
    assert torch.equal(first, torch.rand(3))
    torch.manual_seed(1)
    assert torch.equal(first, torch.rand(3))
    assert torch.equal(first, torch.rand(3, generator=torch.Generator(device).manual_seed(1)))


def test_backward_runs_on_the_device_thread():
    threads = []
    x = torch.ones(3, requires_grad=True)
    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    x.square().sum().backward()
    (thread,) = threads
    assert thread != threading.get_ident()


def test_tensors_can_be_saved_and_copied():
    x = torch.arange(6.0)
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert torch.equal(torch.load(file), x)
    assert torch.equal(copy.deepcopy(x), x)


@pytest.mark.parametrize("implementation", ["foreach", "fused"])
def test_a_step_under_autocast_and_a_scaler(device, implementation):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=0.1, weight_decay=0, **{implementation: True}
    )
    # The scaler divides in float64, which MPS lacks.
    scaler = torch.amp.GradScaler(device, init_scale=64.0, enabled=device == "cuda")
    before = model[2].bias.item()
    with torch.autocast(device, torch.float16):
        out = model(torch.randn(3, 4))
    scaler.scale(out.float().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert out.dtype == torch.float16
    assert model[2].bias.item() == pytest.approx(before - 0.1, abs=1e-5)


def test_torch_accelerator_finds_the_device(device):
    assert torch.accelerator.is_available()
    assert torch.accelerator.current_accelerator().type == device
    assert torch.accelerator.device_count() == 1
    assert torch.accelerator.current_device_index() == 0
    assert torch.accelerator.current_stream().device == torch.device(device, 0)
    assert torch.cuda.is_available() == (device == "cuda")
    assert torch.backends.mps.is_available() == (device == "mps")


def test_transformers_is_told_to_download_no_kernels():
    assert os.environ["USE_HUB_KERNELS"] == "0"


WAITS = {
    "item": lambda x: x[0].item(),
    "copy to the host": lambda x: x.cpu(),
    "copy to the device": lambda x: x.copy_(torch.ones(6, device="cpu")),
    "equal": lambda x: torch.equal(x, x),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 1],
    "host indices": lambda x: x[torch.tensor([0, 1], device="cpu")],
    "accelerator": lambda x: torch.accelerator.synchronize(),
    "module": lambda x: torch.get_device_module(x.device).synchronize(),
}


@pytest.mark.parametrize("name", WAITS)
def test_one_wait_is_counted(name):
    x = torch.arange(6.0)
    with standin.counted() as counts:
        WAITS[name](x)
    assert counts.waits == 1


def test_kernels_and_copies_that_do_not_wait_are_counted():
    x = torch.arange(6.0)
    with standin.counted() as counts:
        (x * 2).view(2, 3).softmax(0)
        x.to("cpu", non_blocking=True)
        torch.ones(2, device="cpu").to(x.device, non_blocking=True)
    assert (counts.waits, counts.kernels) == (0, 2)
    assert (counts.to_host, counts.bytes_to_host) == (1, 24)
    assert (counts.to_device, counts.bytes_to_device) == (1, 8)


def test_waits_and_errors_are_placed_in_nested_counts():
    x = torch.arange(6)
    with standin.counted(under="accelerator/standin/") as outer:
        with standin.counted(under="no/such/folder") as inner:
            WAITS["item"](x)
        with pytest.raises(IndexError):
            x[x + 1]
    line = WAITS["item"].__code__.co_firstlineno
    wait, error = outer.places
    assert wait == ("sync", "_local_scalar_dense", f"test_device.py:{line}")
    assert error[0] == "error" and "out of bounds" in error[1]
    assert inner.places == {("sync", "_local_scalar_dense", None): 1}


def test_a_process_has_one_pose(device):
    standin.install(device)
    with pytest.raises(RuntimeError, match=f"already poses as {device}"):
        standin.install("mps" if device == "cuda" else "cuda")
    with pytest.raises(ValueError, match="not as 'xpu'"):
        standin.install("xpu")
