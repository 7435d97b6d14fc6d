"""Accepting a deliberate mismatch from outside the code that makes it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from gradaudit.report import unmatched
from gradaudit.report.entries import Entry, entries_of, parse_entries
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.intent import Mark
from gradaudit.report.known_mismatches import find_known_mismatch
from gradaudit.report.provenance import Provenance
from gradaudit.report.report import Report
from gradaudit.report.scope import Scope
from gradaudit.report.settings import read_settings
from gradaudit.report.trust import Trust, TrustedModules, advice_on_untrusted

AcceptEntries = Iterable[Mapping[str, object]] | Mapping[str, object] | None
# It ends the advice on a known idiom, until the finding is accepted.
IF_DELIBERATE = "; if that is meant, accept it with gradaudit.intended() or gradaudit accept"


class Acceptance:
    """What ``accept=`` and ``trust=`` say, with the nearest pyproject.toml and the known list."""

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
        self._self_excused: dict[str, None] = {}
        self._uses_known_list = settings.known_mismatches
        # By rule and parameter: why its seen lines are known, or None once one was not accepted.
        self._known_by_parameter: dict[tuple[str, str], str | None] = {}
        self.trust = Trust(trust, settings, trusts_packages)
        self.aliases: dict[str, str] = {}  # a second name by which an entry may call a parameter

    def as_provenance(self) -> Provenance:
        """Return what is in force, as a report states it."""
        entries = [entry.in_full() for entry in self._given + self._of_project]
        trust, excused = self.trust.in_force, list(self._self_excused)
        return Provenance(None, trust, excused, entries, self._uses_known_list)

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
        if not covering and (module := self.trust.excusing_package(mark)):
            self._self_excused[module] = None
        own = self.trust.reason(mark) or (covering[0].reason if covering else None)
        if scopes is None:
            return own or self._known_at_earlier_steps(rule, parameters)
        return own or self.known_reason(rule, scopes)

    def known_reason(self, rule: str, scopes: Collection[Scope]) -> str | None:
        """The reason that the list of known mismatches gives for this place, if it is in use."""
        entry = find_known_mismatch(rule, scopes) if self._uses_known_list else None
        return None if entry is None else entry.full_reason

    def apply(self, finding: Finding, scopes: Collection[Scope] | None, mark: Mark | None) -> None:
        """Make a finding intended if it is accepted. Else say whose mark has not counted."""
        reason = self.reason(finding.rule, scopes, finding.parameters, mark)
        finding.reason = finding.reason or reason
        if scopes:
            self._remember_if_known(finding, scopes)
        if finding.reason is not None:
            finding.severity = Severity.INTENDED
            finding.advice = finding.advice.removesuffix(IF_DELIBERATE)
        elif mark is not None:
            finding.advice = advice_on_untrusted(mark)

    def _remember_if_known(self, finding: Finding, scopes: Collection[Scope]) -> None:
        known = self.known_reason(finding.rule, scopes)
        for name in finding.parameters:
            if finding.reason is None:
                self._known_by_parameter[finding.rule, name] = None
            elif known is not None:
                self._known_by_parameter.setdefault((finding.rule, name), known)

    def _known_at_earlier_steps(self, rule: str, parameters: Sequence[str]) -> str | None:
        """The reason for a write whose line was not seen, if only known lines were seen before.

        A watch sees lines on audited steps alone, and a library such as Opacus writes on all.
        """
        reasons = [self._known_by_parameter.get((rule, name)) for name in parameters]
        return reasons[0] if reasons and all(reasons) else None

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
