"""Whether one series of numbers is computed from others, judged by a few steps of each."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from gradaudit.numerics import thresholds

Series = NDArray[np.float64]

FEWEST_STEPS = 4  # two fix a line, and two more test it
# A formula leaves only rounding. A mere correlation, as of a summed loss with its number of tokens,
# leaves thousands of times as much.
_SHARE_LEFT_BY_A_FORMULA = 1e-6
_BETTER_THAN_A_SCHEDULE = 100  # a smooth run makes everything a function of everything else
_BITS_THAT_ARE_NO_CHANCE = 12


def is_no_coincidence(number: float) -> bool:
    """Return whether it has so many significant bits that no other equals it by chance."""
    if not np.isfinite(number):
        return False
    numerator = abs(float(number).as_integer_ratio()[0])
    return (numerator // ((numerator & -numerator) or 1)).bit_length() >= _BITS_THAT_ARE_NO_CHANCE


def moves_with(result: Sequence[float], source: Sequence[float]) -> bool:
    """Return whether it goes up and down with the source, or against it, without exception."""
    changes = np.diff(np.asarray(result)[np.argsort(source)])
    return bool((changes > 0).all() or (changes < 0).all())


def is_function_of(result: Sequence[float], source: Sequence[float], steps: Sequence[int]) -> bool:
    """Return whether a smooth formula gives the result from the source, and none from the step."""
    if len(result) < FEWEST_STEPS or not moves_with(result, source):
        return False
    degree = (len(result) - 2) // 2
    return any(
        _is_explained(y, _powers(x, degree), steps, _rounding(result) * spread)
        for (x, _), (y, spread) in product(_scales(source), _scales(result))
    )


def is_weighted_sum_of(
    result: Sequence[float], sources: Sequence[Sequence[float]], steps: Sequence[int]
) -> bool:
    if len(result) < len(sources) + FEWEST_STEPS - 1:
        return False
    columns = np.stack([np.ones(len(result)), *(_centred(np.asarray(s)) for s in sources)], axis=1)
    y, spread = _scales(result)[0]
    return _is_explained(y, columns, steps, _rounding(result) * spread)


def _is_explained(y: Series, columns: Series, steps: Sequence[int], rounding: float) -> bool:
    left = _left_by(y, columns)
    by_schedule = _left_by(y, _powers(np.asarray(steps, dtype=np.float64), columns.shape[1] - 1))
    is_exact = left <= _SHARE_LEFT_BY_A_FORMULA * np.ptp(y) + rounding
    return bool(is_exact and by_schedule > _BETTER_THAN_A_SCHEDULE * max(left, rounding))


def _left_by(y: Series, columns: Series) -> float:
    centred = y - y.mean()
    return float(np.abs(columns @ np.linalg.lstsq(columns, centred, rcond=None)[0] - centred).max())


def _scales(series: Sequence[float]) -> list[tuple[Series, float]]:
    """Return it as it is and as logarithms, each with what a relative change of 1 amounts to."""
    plain = np.asarray(series, dtype=np.float64)
    size = np.abs(plain)
    return [(plain, float(size.max())), *([(np.log(size), 1.0)] if size.all() else [])]


def _powers(x: Series, degree: int) -> Series:
    return np.asarray(np.polynomial.chebyshev.chebvander(_centred(x), degree), dtype=np.float64)


def _centred(x: Series) -> Series:
    centred: Series = 2 * (x - x.min()) / (np.ptp(x) or 1.0) - 1
    return centred


def _rounding(series: Sequence[float]) -> float:
    with np.errstate(over="ignore"):
        is_single = all(float(np.float32(number)) == number for number in series)
    return thresholds.ROUNDINGS_OF_A_SUM * float(np.finfo(np.float32 if is_single else float).eps)
