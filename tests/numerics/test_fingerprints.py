"""Fingerprints show small changes, and let rounding pass, for tensors of every form."""

import numpy as np
import pytest
import torch

from gradaudit.numerics.fingerprints import Fingerprints

SHAPES = [(), (7,), (5, 9), (3, 9000), (130, 70), (9000, 3), (20_001,), (8, 16, 9, 9)]


def of(tensor, **options):
    return Fingerprints([(0, tensor)], **options)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("place", [0, -1])
def test_one_flipped_sign_shows_and_is_located(shape, place):
    tensor = torch.rand(shape) + 1
    before = of(tensor)
    tensor.view(-1)[place] *= -1
    after = of(tensor)
    mask = after.as_tensor(0, before.of(0) != after.of(0), tensor)
    assert mask.flatten()[place] and mask.float().mean() <= max(1 / 3, 1 / tensor.numel())
    assert len(after.numbers) <= 4096


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(64, 512), (4, 8192), (1, 5000)], ids=str)
def test_scaling_a_gradient_of_rank_one_stays_within_the_allowance(shape, dtype):
    torch.manual_seed(0)
    for _ in range(100):
        gradient = (torch.randn(shape[0], 1) ** 3 * torch.randn(shape[1])).to(dtype)
        expected, found = 0.37 * of(gradient).of(0), of(gradient * 0.37, with_norms=True)
        assert (np.abs(found.of(0) - expected) <= found.allowance(0, expected)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("order", [1, -1])
def test_all_at_once_allows_no_more_than_each_alone(order, dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(shape).to(dtype) * 10.0**-n for n, shape in enumerate([(0,), *SHAPES])]
    before, verdicts = Fingerprints(enumerate(tensors)), set()
    for _ in range(200):
        scaled = [tensor * 0.37 for tensor in tensors]
        size = 10 ** (-8 * torch.rand(()).item()) if torch.rand(()) < 0.8 else 0.0
        scaled[torch.randint(1, len(scaled), ()).item()].view(-1)[-1] *= 1 + 100 * size
        after = Fingerprints([*enumerate(scaled)][::order])
        verdicts.add(is_scaled := after.is_scaled_from(before, 0.37))
        for key in after.keys[::order][1:] if is_scaled else ():
            expected = before.of(key) * 0.37
            assert (np.abs(after.of(key) - expected) <= after.allowance(key, expected)).all()
    assert verdicts == {True, False}


@pytest.mark.parametrize("rows", [64, 66, 68])
def test_a_row_has_its_number_however_the_matrix_is_stored_or_split(rows):
    matrix = torch.randn(rows + 1, 200)
    expected = of(matrix).numbers[:rows]
    with_gaps = torch.stack([matrix, matrix], dim=2)[:rows, :, 0]
    for stored in (matrix[:rows], matrix[:rows].T.contiguous().T, with_gaps):
        np.testing.assert_allclose(of(stored).numbers, expected, atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("number", [torch.nan, torch.inf])
def test_what_is_not_finite_shows(shape, number):
    tensor = torch.ones(shape)
    tensor.view(-1)[-1] = number
    assert Fingerprints([(1, torch.empty(0)), (2, tensor), (3, torch.ones(2))]).non_finite() == [2]


def test_large_numbers_whose_sum_would_overflow():
    assert not of(torch.full((100,), 6e4, dtype=torch.float16)).non_finite()


@pytest.mark.default_device_is_the_host
def test_a_sparse_gradient_has_the_fingerprint_of_its_dense_form():
    table = torch.nn.Embedding(5000, 8, sparse=True)
    table(torch.tensor([3, 4999, 3])).square().sum().backward()
    gradient = table.weight.grad
    np.testing.assert_allclose(of(gradient).numbers, of(gradient.to_dense()).numbers, atol=1e-5)
