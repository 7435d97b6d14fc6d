"""Accepting a deliberate mismatch from outside the code that makes it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from gradaudit.report import unmatched
from gradaudit.report.entries import Entry, entries_of, parse_entries
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.intent import Mark
from gradaudit.report.report import Report
from gradaudit.report.scope import Scope
from gradaudit.report.settings import read_settings
from gradaudit.report.trust import Trust, TrustedModules, advice_on_untrusted

AcceptEntries = Iterable[Mapping[str, object]] | Mapping[str, object] | None
# It ends the advice on a known idiom, until the finding is accepted.
IF_DELIBERATE = "; if that is meant, accept it with gradaudit.intended() or gradaudit accept"


class Acceptance:
    """What ``accept=`` and ``trust=`` say, together with the nearest pyproject.toml."""

    def __init__(
        self,
        accept: AcceptEntries = None,
        trust: TrustedModules = None,
        trusts_packages: bool = True,
    ) -> None:
        settings = read_settings(Path.cwd())
        self._given = parse_entries(accept, "accept=", settings.folder)
        self._of_project = entries_of(settings)
        self._matched: set[Entry] = set()
        self.trust = Trust(trust, settings, trusts_packages)
        self.aliases: dict[str, str] = {}  # a second name by which an entry may call a parameter

    def reason(
        self,
        rule: str,
        scopes: Collection[Scope] | None = (),
        parameters: Sequence[str] = (),
        mark: Mark | None = None,
    ) -> str | None:
        """Why a cause is accepted, given its place, all that it reaches, and its mark.

        The entries that cover it count as matched from now on.
        """
        names = [[name, self.aliases.get(name, name)] for name in parameters]
        covering = [e for e in self._given + self._of_project if e.covers(rule, scopes, names)]
        self._matched.update(covering)
        return self.trust.reason(mark) or (covering[0].reason if covering else None)

    def apply(self, finding: Finding, scopes: Collection[Scope] | None, mark: Mark | None) -> None:
        """Make a finding intended if it is accepted. Else say whose mark has not counted."""
        reason = self.reason(finding.rule, scopes, finding.parameters, mark)
        finding.reason = finding.reason or reason
        if finding.reason is not None:
            finding.severity = Severity.INTENDED
            finding.advice = finding.advice.removesuffix(IF_DELIBERATE)
        elif mark is not None:
            finding.advice = advice_on_untrusted(mark)

    def note_unmatched(self, report: Report) -> None:
        """Call it on a finished report. An entry may be for something that was not checked."""
        if report.unchecked or (report.run is not None and report.run.exception):
            return
        notes = [unmatched.note(e, "accept=") for e in self._given if e not in self._matched]
        notes += [
            unmatched.note(entry, "pyproject.toml")
            for entry in self._of_project
            if entry not in self._matched and not unmatched.is_for_other_code(entry)
        ]
        report.coverage.notes += dict.fromkeys(notes)
