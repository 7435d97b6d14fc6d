"""Failures inside gradaudit: how they are told apart, worded and logged."""

import logging
import os
import signal
from traceback import walk_tb

_LONGEST_MESSAGE = 300
# The allocators of CUDA and XPU raise a class of their own. All else raises RuntimeError.
_OUT_OF_MEMORY_PHRASES = (
    "out of memory",  # MPS, and CUDA's driver
    "out_of_device_memory",  # XPU's driver
    "out_of_host_memory",
    "invalid buffer size",  # MPS, for a tensor that is larger than any buffer may be
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "alloc_failed",  # cuBLAS and its kin
    "allocation_failed",  # cuDNN 9
)
_LONGEST_USER_ERROR = 200  # a compiler's errors run to pages

TAPE_LEVEL = logging.DEBUG // 2
"""A tape's dump is long, so it is logged only on request, beneath DEBUG."""

logger = logging.getLogger("gradaudit")
logger.addHandler(logging.NullHandler())
if _wanted := os.environ.get("GRADAUDIT_DEBUG"):
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(TAPE_LEVEL if _wanted == "tape" else logging.DEBUG)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an allocation failed, in this exception or in one that it was raised from."""
    while error is not None:
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            return True
        if any(phrase in str(error).lower() for phrase in _OUT_OF_MEMORY_PHRASES):
            return True
        error = error.__cause__
    return False


def raise_if_out_of_memory(error: Exception) -> None:
    """Call this wherever an exception is read as a fact, such as "there is no such kernel"."""
    if is_out_of_memory(error):
        raise error


def raise_if_from_signal_handler(error: Exception) -> None:
    """A handler runs wherever the signal lands. What it raises is meant for the user's code."""
    handlers = map(signal.getsignal, signal.valid_signals())
    functions = [getattr(handler, "func", handler) for handler in handlers if callable(handler)]
    codes = {getattr(f, "__code__", getattr(type(f).__call__, "__code__", None)) for f in functions}
    if any(frame.f_code in codes for frame, _ in walk_tb(error.__traceback__)):
        raise error


def failure_of_users_code(error: Exception) -> str:
    """Describe it in one line. An exception that says nothing about that code is raised again."""
    raise_if_out_of_memory(error)
    raise_if_from_signal_handler(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_LONGEST_USER_ERROR]


def describe_failure(error: BaseException) -> str:
    what = "ran out of memory" if is_out_of_memory(error) else "failed"
    return f"gradaudit {what}: {type(error).__name__}: {error}"[:_LONGEST_MESSAGE]
