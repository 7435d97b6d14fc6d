"""Each quirk does what it says while it is on, and nothing after."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests import standin

pytestmark = pytest.mark.standin
as_cuda = pytest.mark.standin("cuda")
# float32 holds it, and TF32 rounds it to 1.
NEARLY_ONE = 1 + 2**-12


def varies(function):
    return len({tuple(function().flatten().tolist()) for _ in range(20)}) > 1


def copy_is_late():
    x, host = torch.ones(3), torch.zeros(3, device="cpu")
    host.copy_(x, non_blocking=True)
    x.add_(1)  # this comes after the copy on the stream
    is_late = host.tolist() == [0, 0, 0]
    torch.accelerator.synchronize()
    assert host.tolist() == [1, 1, 1]
    return is_late


def convolution_is_rounded():
    return F.conv1d(torch.full((1, 1, 1), NEARLY_ONE), torch.ones(1, 1, 1)).item() == 1


def convolution_backward_is_rounded():
    weight = torch.ones(1, 1, 1, requires_grad=True)
    F.conv1d(torch.full((1, 1, 1), NEARLY_ONE), weight).sum().backward()
    return weight.grad.item() == 1


def index_add_varies():
    index, source = torch.zeros(200, dtype=torch.int64), torch.randn(200, 4)
    return varies(lambda: torch.zeros(1, 4).index_add(0, index, source))


def scatter_add_varies():
    index, source = torch.zeros(200, 4, dtype=torch.int64), torch.randn(200, 4)
    return varies(lambda: torch.zeros(1, 4).scatter_add_(0, index, source))


def attention_backward_varies():
    query, key = torch.randn(1, 1, 4, 8, requires_grad=True), torch.randn(1, 1, 50, 8)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        total = F.scaled_dot_product_attention(query, key, key).sum()
    return varies(lambda: torch.autograd.grad(total, query, retain_graph=True)[0])


def attention_takes_cudnn():
    x = torch.randn(1, 1, 4, 8).half().requires_grad_()
    return "Cudnn" in F.scaled_dot_product_attention(x, x, x).grad_fn.name()


@pytest.mark.parametrize(
    ("quirk", "shows"),
    [
        ("late_copies", copy_is_late),
        pytest.param("tf32", convolution_is_rounded, marks=as_cuda),
        pytest.param("tf32", convolution_backward_is_rounded, marks=as_cuda),
        pytest.param("atomics", index_add_varies, marks=as_cuda),
        pytest.param("atomics", scatter_add_varies, marks=as_cuda),
        pytest.param("atomics", attention_backward_varies, marks=as_cuda),
        pytest.param("cudnn_attention", attention_takes_cudnn, marks=as_cuda),
    ],
)
def test_a_quirk_shows_within_its_block(quirk, shows, pytestconfig):
    with standin.quirks(quirk):
        with standin.quirks(quirk):
            assert shows()
        assert shows()
    assert shows() == (quirk in pytestconfig.getoption("--quirks").split(","))


def test_new_memory_is_dirty_by_default():
    assert torch.empty(3).isnan().all()
    assert torch.empty(3, dtype=torch.int64).tolist() == [-1, -1, -1]


def test_a_copy_back_to_the_device_reads_a_late_copy(device):
    with standin.quirks("late_copies"):
        host = torch.arange(3.0).to("cpu", non_blocking=True)
        assert host.to(device, non_blocking=True).tolist() == [0, 1, 2]


@pytest.fixture
def matmul_settings():
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    yield settings
    settings.fp32_precision = before


@as_cuda
@pytest.mark.parametrize(("precision", "product"), [("tf32", 1), ("ieee", NEARLY_ONE)])
def test_tf32_follows_the_setting_for_matrix_products(precision, product, matmul_settings):
    matmul_settings.fp32_precision = precision
    x, one = torch.full((1, 1), NEARLY_ONE), torch.ones(1, 1)
    with standin.quirks("tf32"):
        assert torch.mm(x, one).item() == product
        assert torch.bmm(one[None], x[None]).item() == product
        assert torch.addmm(one, x, one, alpha=2).item() == 1 + 2 * product
        assert torch.mm(torch.empty(1, 1), one).isnan().all()


@as_cuda
def test_atomics_change_only_the_order():
    index, source = torch.tensor([0, 1, 0, 1]), torch.tensor([1.0, 2.0, 4.0, 8.0])
    target = torch.ones(2)
    with standin.quirks("atomics"):
        assert target.scatter_add(0, index, source).tolist() == [6, 11]
        assert target.index_add_(0, index, source, alpha=2) is target
    assert target.tolist() == [11, 21]


@as_cuda
def test_atomics_yield_to_deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        with standin.quirks("atomics"):
            assert not index_add_varies()
            assert not scatter_add_varies()
    finally:
        torch.use_deterministic_algorithms(False)


@as_cuda
def test_atomics_draw_nobodys_random_numbers():
    def states():
        return (
            random.getstate(),
            torch.get_rng_state().tolist(),
            torch.cuda.get_rng_state().tolist(),
        )

    before = states()
    with standin.quirks("atomics"):
        torch.zeros(1).index_add(0, torch.zeros(9, dtype=torch.int64), torch.ones(9))
    assert states() == before


def test_an_unknown_quirk_is_refused():
    with pytest.raises(ValueError, match="no quirk 'tf16'; it has dirty"), standin.quirks("tf16"):
        pass


@pytest.mark.standin("mps")
def test_mps_lacks_the_quirks_of_cuda():
    with pytest.raises(ValueError, match=r"as mps .* no quirk 'tf32'"), standin.quirks("tf32"):
        pass
