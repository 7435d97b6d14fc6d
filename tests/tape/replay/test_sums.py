from itertools import permutations

import pytest
import torch

from gradaudit.numerics.precision import Precision
from gradaudit.tape.replay import sums

LARGE = (512, 256)


def added(gradients, is_literal=True):
    parts = []
    for gradient in gradients:
        sums.add_part(parts, gradient, Precision.DOUBLE, is_literal)
    return sums.total(parts, Precision.DOUBLE)


def random_gradients(count, shape=LARGE):
    return list(
        torch.randn(
            count, *shape, generator=torch.Generator(torch.get_default_device()).manual_seed(0)
        )
    )


@pytest.mark.default_device_is_the_host
def test_a_literal_sum_of_three_has_the_bits_of_autograd_and_changes_no_part():
    first, second, third = parts = random_gradients(3)
    assert torch.equal(added(parts), first + second + third)
    assert all(map(torch.equal, parts, random_gradients(3)))


@pytest.mark.parametrize(
    ("count", "shape", "is_literal"), [(3, LARGE, False), (3, (4, 4), True), (5, LARGE, True)]
)
def test_other_sums_are_wide(count, shape, is_literal):
    parts = random_gradients(count, shape)
    assert torch.equal(added(parts, is_literal), sum(part.double() for part in parts))


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_one_element_that_cancels_keeps_what_float32_would_lose(order):
    small, large = torch.ones(LARGE), torch.zeros(LARGE)
    large[7, 9] = 2.0**27
    parts = [small, large, -large]
    assert added([parts[n] for n in order])[7, 9] == 1


def test_a_partial_sum_that_overflows_is_widened():
    large = torch.full(LARGE, 3e38)
    assert torch.equal(added([large, large, -large]).float(), large)
