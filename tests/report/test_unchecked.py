import pytest

from gradaudit.report.unchecked import Unchecked, UncheckedError


def test_a_full_list_says_that_it_is_full():
    unchecked = Unchecked()
    for n in range(500):
        unchecked.mark(f"item {n}")
    assert len(unchecked.items) == 101 and "not listed" in unchecked.items[-1]


def test_a_guard_keeps_errors_and_lets_an_interrupt_through():
    unchecked = Unchecked()
    for error in (UncheckedError("this: too coarse"), MemoryError()):
        with unchecked.guard("that"):
            raise error
    with pytest.raises(KeyboardInterrupt), unchecked.guard("other"):
        raise KeyboardInterrupt
    assert unchecked.items == [
        "this: too coarse",
        "that: gradaudit ran out of memory: MemoryError: ",
    ]
