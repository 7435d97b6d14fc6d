"""Is what moves my weights really the derivative of the loss I log?

PYTEST_DONT_REWRITE: else pytest warns whenever a package with a plugin is imported before it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gradaudit.report.errors import GradientWarning, UsageError
from gradaudit.report.finding import Finding
from gradaudit.report.intent import intended
from gradaudit.report.report import InconsistentGradientError, Report

if TYPE_CHECKING:
    from gradaudit.auditing.audit_loss import assert_consistent, audit
    from gradaudit.auditing.audit_operator import assert_op, audit_op
    from gradaudit.capturing.captured_step import load_step
    from gradaudit.comparing.losses import assert_same, compare
    from gradaudit.diffing.comparison import diff
    from gradaudit.watching.session import guard, watch

__all__ = [
    "Finding",
    "GradientWarning",
    "InconsistentGradientError",
    "Report",
    "UsageError",
    "assert_consistent",
    "assert_op",
    "assert_same",
    "audit",
    "audit_op",
    "compare",
    "diff",
    "guard",
    "intended",
    "load_step",
    "watch",
]

# Loaded on first use, so that the command's --help does not wait for torch.
_NEEDS_TORCH = {
    "assert_consistent": "gradaudit.auditing.audit_loss",
    "assert_op": "gradaudit.auditing.audit_operator",
    "audit": "gradaudit.auditing.audit_loss",
    "audit_op": "gradaudit.auditing.audit_operator",
    "assert_same": "gradaudit.comparing.losses",
    "compare": "gradaudit.comparing.losses",
    "watch": "gradaudit.watching.session",
    "guard": "gradaudit.watching.session",
    "diff": "gradaudit.diffing.comparison",
    "load_step": "gradaudit.capturing.captured_step",
    "lab": "gradaudit.lab",
}


def __getattr__(name: str) -> object:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'gradaudit' has no attribute {name!r}")
    module = import_module(_NEEDS_TORCH[name])
    return module if name == "lab" else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
