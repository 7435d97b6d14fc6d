"""What gradaudit raises for input that it cannot work with, and what a watch warns with."""


class UsageError(ValueError):
    """The input cannot be audited; the message names the cause."""


class GradientWarning(UserWarning):
    """A watch has found something."""
