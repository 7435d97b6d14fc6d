"""Is what moves my weights really the derivative of the loss I log?"""

from importlib import import_module
from typing import TYPE_CHECKING

from gradaudit.findings.errors import UsageError
from gradaudit.findings.finding import Finding
from gradaudit.findings.intent import intended
from gradaudit.findings.report import Report

if TYPE_CHECKING:
    from gradaudit.checkpoints.comparison import diff
    from gradaudit.checks.loss import assert_consistent, audit
    from gradaudit.checks.operator import audit_op
    from gradaudit.monitor.session import watch

__all__ = [
    "Finding",
    "Report",
    "UsageError",
    "assert_consistent",
    "audit",
    "audit_op",
    "diff",
    "intended",
    "watch",
]

# Loaded on first use, so that the command's --help does not wait for torch.
_NEEDS_TORCH = {
    "assert_consistent": "gradaudit.checks.loss",
    "audit": "gradaudit.checks.loss",
    "audit_op": "gradaudit.checks.operator",
    "watch": "gradaudit.monitor.session",
    "diff": "gradaudit.checkpoints.comparison",
    "lab": "gradaudit.lab",
}


def __getattr__(name: str) -> object:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'gradaudit' has no attribute {name!r}")
    module = import_module(_NEEDS_TORCH[name])
    return module if name == "lab" else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
