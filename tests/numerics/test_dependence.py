"""A formula is told from a schedule, from chance and from a mere correlation."""

import math

import numpy as np
import pytest

from gradaudit.numerics.dependence import is_function_of, is_no_coincidence, is_weighted_sum_of


def is_ever_found(result, source):
    return any(is_function_of(result[:n], source[:n], range(n)) for n in range(1, 17))


def noisy(seed):
    return (2 + np.random.default_rng(seed).normal(0, 0.3, 16)).astype(np.float32).tolist()


FORMULAS = {
    "plus epsilon": lambda n: n + 1e-8,
    "reciprocal": lambda n: 1 / (n + 1e-8),
    "root": math.sqrt,
    "exponential": lambda n: math.exp(-n),
    "tanh": math.tanh,
    "in float32": lambda n: float(np.float32(n) * np.float32(0.1)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula(name):
    for source in map(noisy, range(20)):
        assert is_ever_found(list(map(FORMULAS[name], source)), source)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rate", [1e-4, 1e-2, 0.3])
def test_a_schedule_beside_a_loss_that_falls_smoothly(rate, dtype):
    """Two exact exponentials are a formula of each other, so the loss has another shape."""
    steps = np.arange(1, 17)
    source = (np.exp(-np.sqrt(rate * steps + 1)) + 0.5).astype(dtype).tolist()
    for schedule in (steps / 100, np.cos(steps / 50), 0.99**steps, 1 / np.sqrt(steps)):
        assert not is_ever_found(schedule.astype(dtype).tolist(), source)


def test_chance_and_a_summed_loss_beside_its_number_of_tokens():
    for seed in range(100):
        generator = np.random.default_rng(seed)
        tokens = generator.uniform(50, 500, 16).round()
        total = tokens * (10.8 + generator.normal(0, 0.02, 16))
        assert not is_ever_found(tokens.tolist(), total.tolist())
        assert not is_ever_found(generator.random(16).tolist(), total.tolist())


def test_a_weighted_sum():
    first, second, other = map(noisy, range(3))
    total = [0.1 * a + 3 * b for a, b in zip(first, second, strict=True)]
    assert is_weighted_sum_of(total[:5], [first[:5], second[:5]], range(5))
    assert not is_weighted_sum_of(total, [first, other], range(16))


def test_only_many_bits_are_no_coincidence():
    assert is_no_coincidence(float(np.float32(math.pi)))
    assert not any(map(is_no_coincidence, (0.0, 1.0, -0.375, 2.0**40, math.nan)))
