"""Errors: input that gradaudit cannot work with, and failures of its own."""


class UsageError(ValueError):
    """The input cannot be audited; the message names the cause."""


def own_failure(error: Exception) -> str:
    """The unchecked item for an exception inside gradaudit."""
    return f"gradaudit failed: {type(error).__name__}: {error}"[:300]


class GradientWarning(UserWarning):
    """A watch has found something."""
