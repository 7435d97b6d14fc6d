"""Gathers the tests' reports, prints them at the end, and writes them as one."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator

import pytest

from gradaudit.integrations.pytest_plugin.audits import NO_BACKWARD, OPTED_OUT, RESULT
from gradaudit.report.errors import UsageError
from gradaudit.report.finding import Severity
from gradaudit.report.merging import absorb
from gradaudit.report.new_entries import is_worth_accepting
from gradaudit.report.output_files import OutputFile, require_replaceable
from gradaudit.report.printable import printable
from gradaudit.report.report import Coverage, Report, Verdict
from gradaudit.report.unmatched import keep_shared_notes

_NOTHING_AUDITED = "everything: no test has called backward()"
_CUT_SHORT = "the remaining tests: the session was cut short"
_HOW_TO_ACCEPT = (
    "help: to accept what is deliberate, save a report with --gradaudit-json FILE, "
    "and run gradaudit accept FILE --reason TEXT"
)
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # xdist's workers send their results to the controller
        return
    name = config.getoption("gradaudit_json")
    file = None if name is None else OutputFile(config.invocation_params.dir / name)
    if file is not None:
        try:
            require_replaceable(file.path)
        except UsageError as error:
            raise pytest.UsageError(f"--gradaudit-json: {printable(str(error))}") from None
        file.claim()
        config.add_cleanup(file.release)
    config.pluginmanager.register(Summary(file))


class Summary:
    def __init__(self, file: OutputFile | None) -> None:
        self._file, self._failure = file, ""
        self._reports: dict[str, Report] = {}
        self._others: dict[str, str] = {}  # why each other test has no report
        self._unfinished: set[str] = set()
        self._failed: defaultdict[str, str] = defaultdict(str)  # what pytest shows of each test
        self._merged = Report()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test, result = report.nodeid, getattr(report, RESULT, None)
        if report.failed:
            self._failed[test] += report.longreprtext
        if result is None:
            self._unfinished.add(test)
            return
        self._unfinished.discard(test)
        if result in (NO_BACKWARD, OPTED_OUT):
            self._others[test] = result
        else:
            self._reports[test] = Report.load(result)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        for test in self._unfinished:  # as when an xdist worker crashes
            self._reports[test] = Report(unchecked=["everything: the test did not finish"])
        is_cut_short = exitstatus not in _FINISHED or bool(session.shouldfail or session.shouldstop)
        self._merged = _merged(dict(sorted(self._reports.items())), is_cut_short)
        try:
            if self._file is not None:
                self._file.write(self._merged.to_json())
        except (UsageError, OSError) as error:
            self._failure, session.exitstatus = str(error), pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        is_verbose = terminalreporter.verbosity > 0
        terminalreporter.section("gradaudit")
        for test, report in sorted(self._reports.items()):
            details = list(self._details(test, report, is_verbose))
            if details or is_verbose or report.verdict is not Verdict.CONSISTENT:
                terminalreporter.line(f"{report.verdict}: {printable(test)}")
                for line in "\n".join(details).split("\n") if details else ():
                    terminalreporter.line(f"    {line}")
        for note in self._merged.coverage.notes:
            terminalreporter.line(f"note: {printable(note)}")
        if not self._reports:
            terminalreporter.line(f"not checked: {_NOTHING_AUDITED}")
        if is_worth_accepting(self._merged.findings):
            terminalreporter.line(_HOW_TO_ACCEPT)
        if self._failure:
            terminalreporter.line(printable(self._failure), red=True)
        terminalreporter.line(f"gradaudit: {self._tally()}", bold=True)

    def _details(self, test: str, report: Report, is_verbose: bool) -> Iterator[str]:
        """Without the errors that the test's failure has already shown."""
        for finding in report.findings:
            is_wanted = is_verbose or finding.severity is not Severity.INTENDED
            if is_wanted and str(finding) not in self._failed[test]:
                yield str(finding)
        yield from (f"not checked: {printable(item)}" for item in report.unchecked)

    def _tally(self) -> str:
        counts = Counter([str(report.verdict) for report in self._reports.values()])
        counts.update(self._others.values())
        kinds = [str(kind) for kind in (*Verdict, NO_BACKWARD, OPTED_OUT) if counts[kind]]
        return ", ".join(f"{counts[kind]:,} {kind}" for kind in kinds) or "no test ran"


def _merged(reports: dict[str, Report], is_cut_short: bool) -> Report:
    tests = f"{len(reports):,} test{'' if len(reports) == 1 else 's'}"
    merged = Report(coverage=Coverage(f"the backward calls of {tests}"))
    for test, report in reports.items():
        part = copy.deepcopy(report)
        part.unchecked = [f"{item} (in {test})" for item in part.unchecked]
        absorb(merged, part)
        merged.coverage.parameters += part.coverage.parameters
        merged.coverage.weights += part.coverage.weights
    if not reports:
        merged.unchecked.append(_NOTHING_AUDITED)
    if is_cut_short:
        merged.unchecked.append(_CUT_SHORT)
    keep_shared_notes(merged, reports.values())
    return merged
