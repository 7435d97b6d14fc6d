"""Tells whether several means weigh their tokens alike."""

from gradaudit.numerics import thresholds


def count_equally_though_uneven(counts: list[float], shares: list[float]) -> str:
    """The evidence that means over different numbers of tokens have equal shares, or nothing."""
    if _are_equal(counts, thresholds.EQUAL_WITHIN):
        return ""
    if not _are_equal([abs(share) for share in shares], 1 + thresholds.INVISIBLE_SHARE):
        return ""
    return (
        f"they have {min(counts):,.6g} to {max(counts):,.6g} tokens or samples, so one may "
        f"weigh {max(counts) / min(counts):.3g} times as much as another"
    )


def _are_equal(numbers: list[float], within: float) -> bool:
    return min(numbers) > 0 and max(numbers) <= within * min(numbers)
