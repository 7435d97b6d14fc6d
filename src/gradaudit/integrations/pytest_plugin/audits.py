"""The hooks that audit each test. Under xdist they run in the workers."""

import warnings
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import pytest

from gradaudit.integrations.pytest_plugin import MARKER
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.errors import UsageError
from gradaudit.report.finding import Severity

if TYPE_CHECKING:
    from gradaudit.live.each_backward.listener import BackwardListener

RESULT = "gradaudit"
"""The attribute of a test's last pytest report: our report as JSON, or one of the next two."""
NO_BACKWARD, OPTED_OUT = "without a backward", "opted out"

_ACCEPTANCE = pytest.StashKey[Acceptance]()
_LISTENER = pytest.StashKey["BackwardListener"]()
_RAISED = pytest.StashKey[set[object]]()  # the errors that have already failed a phase


def pytest_configure(config: pytest.Config) -> None:
    """The settings are read now, since a test may change the working folder."""
    try:
        config.stash[_ACCEPTANCE] = Acceptance()
    except UsageError as error:
        raise pytest.UsageError(f"gradaudit: {error}") from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, Any, Any]:
    if item.get_closest_marker(MARKER) is None:
        item.stash[_LISTENER] = _new_listener(item.config.stash[_ACCEPTANCE])
        item.stash[_RAISED] = set()
    with _listening(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    """An error in a fixture's setup also fails the test here."""
    return (yield from _audited(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, Any, Any]:
    return (yield from _audited(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """xdist carries a report's attributes to the process that prints the summary."""
    result = yield
    if call.when == "setup" and call.excinfo is not None:
        _new_errors(item)  # the test will not run, and its teardown is not to blame
    if call.when == "teardown":
        setattr(result, RESULT, _finish(item))
    return result


def _new_listener(acceptance: Acceptance) -> "BackwardListener":
    """torch is imported only now, after the test files have set up its environment."""
    with warnings.catch_warnings(action="ignore"):
        from gradaudit.live.each_backward.listener import BackwardListener
        from gradaudit.tape.origin import mark_audit_boundary

    mark_audit_boundary("_pytest.runner")
    return BackwardListener(acceptance)


def _listening(item: pytest.Item) -> AbstractContextManager[None]:
    return item.stash[_LISTENER].listening() if _LISTENER in item.stash else nullcontext()


def _audited(item: pytest.Item) -> Generator[None, Any, Any]:
    """A test that fails or skips by itself keeps its own outcome. The summary has our findings."""
    __tracebackhide__ = True
    try:
        with _listening(item):
            result = yield
    finally:
        errors = _new_errors(item)
    if errors:
        pytest.fail("\n\n".join(errors), pytrace=False)
    return result


def _new_errors(item: pytest.Item) -> list[str]:
    listener = item.stash.get(_LISTENER, None)
    if listener is None or not listener.calls:
        return []
    listener.give_up_waiting()
    findings = listener.report.findings
    errors = {(f.rule, f.location): f for f in findings if f.severity is Severity.ERROR}
    new = [str(finding) for key, finding in errors.items() if key not in item.stash[_RAISED]]
    item.stash[_RAISED].update(errors)
    return new


def _finish(item: pytest.Item) -> str:
    if _LISTENER not in item.stash:
        return OPTED_OUT
    listener = item.stash[_LISTENER]
    del item.stash[_LISTENER]
    listener.close()
    report = listener.report
    if not listener.calls and not report.unchecked:
        return NO_BACKWARD
    item.config.stash[_ACCEPTANCE].note_unmatched(report)
    return report.to_json()
