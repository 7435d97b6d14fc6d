"""The error for input that gradaudit cannot work with."""


class UsageError(ValueError):
    """The input cannot be audited; the message names the cause."""
