import pytest
import torch

from gradaudit.numerics.noise import Difference, is_significant
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import dot, norm, norm_on_device


def with_noise(difference, noise):
    """The difference as measured once, then three times with other rounding."""
    exact = difference + noise * torch.randn_like(difference)
    return [exact, *(exact + noise * torch.randn_like(exact) for _ in range(3))]


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_noise_alone_is_not_significant_at_any_scale(scale):
    assert Difference.judge(with_noise(torch.zeros(300, 300), scale)).significant is None


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_one_wrong_element_is_named_at_any_scale(scale):
    difference = torch.zeros(300, 300)
    difference[7, 9] = 50 * scale
    assert Difference.judge(with_noise(difference, scale)).significant.nonzero().tolist() == [
        [7, 9]
    ]


def test_a_bias_too_small_for_any_one_element_counts_over_the_tensor():
    assert Difference.judge(with_noise(torch.full((50, 50), 6.0), 1.0)).significant.all()


def test_a_noisy_row_has_a_floor_of_its_own():
    noise = torch.ones(100, 100)
    noise[3] = 1000
    assert Difference.judge(with_noise(torch.zeros(100, 100), noise)).significant is None


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_norm_neither_underflows_nor_overflows(size):
    assert norm(torch.full((4,), size)) == pytest.approx(2 * size, rel=1e-6, abs=0)


def test_dot_leaves_out_what_is_not_a_number():
    assert dot(torch.tensor([2.0, torch.inf]), torch.tensor([3.0, 0.0])).tolist() == [6, 0]


def test_draws_are_seeded_and_leave_the_generator_alone():
    like, state = torch.empty(1000), torch.get_rng_state()
    assert torch.equal(draw(like, 1), draw(like, 1)) and not torch.equal(
        draw(like, 1), draw(like, 2)
    )
    assert draw(like, 1, away_from_zero=True).abs().min() >= 0.5
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("shape", [(), (3,), (40, 40)])
@pytest.mark.parametrize("size, expected", [(0.0, False), (1000.0, True)])
def test_the_question_without_a_wait_has_the_same_answer(shape, size, expected):
    samples = with_noise(torch.full(shape, size), 1.0)
    assert bool(is_significant(samples)) is expected
    assert (Difference.judge(samples).significant is not None) is expected


@pytest.mark.parametrize("numbers", [[], [0.0, 0.0], [1.0, torch.inf], [1.0, torch.nan]])
def test_a_difference_without_a_scale_is_not_significant(numbers):
    samples = [torch.tensor(numbers)] * 4
    assert not is_significant(samples)
    assert Difference.judge(samples) == Difference(0.0, 0.0, None)


def test_a_difference_without_any_noise_is_significant():
    assert is_significant([torch.tensor([0.0, 1e-20])] * 4)


@pytest.mark.parametrize(
    "numbers, expected",
    [([], 0), ([0.0], 0), ([3e-30, 4e-30], 5e-30), ([3e30, 4e30], 5e30), ([torch.inf], torch.inf)],
)
def test_both_norms_survive_underflow_and_overflow(numbers, expected):
    tensor = torch.tensor(numbers)
    assert norm(tensor) == pytest.approx(expected, rel=1e-6, abs=0)
    assert float(norm_on_device(tensor)) == pytest.approx(expected, rel=1e-6, abs=0)
