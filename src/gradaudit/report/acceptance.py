"""Accepting a deliberate mismatch from outside the code that makes it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from gradaudit.report.errors import UsageError
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.intent import Mark
from gradaudit.report.rules import RULES
from gradaudit.report.settings import matches, read_settings, unknown_name
from gradaudit.report.trust import Trust, TrustedModules, advice_on_untrusted

AcceptEntries = Iterable[Mapping[str, object]] | Mapping[str, object] | None


@dataclass(frozen=True)
class _Entry:
    rule: str
    reason: str
    module: str | None
    parameters: tuple[str, ...]

    def covers(self, rule: str, modules: Collection[str], parameters: list[list[str]]) -> bool:
        """Each of the ``parameters`` is given by all of its names."""
        if rule != self.rule:
            return False
        if self.module and not any(matches(name, self.module) for name in modules):
            return False
        if not self.parameters:
            return True
        return bool(parameters) and all(
            any(matches(name, pattern) for name in names for pattern in self.parameters)
            for names in parameters
        )


class Acceptance:
    """What ``accept=`` and ``trust=`` say, together with the nearest pyproject.toml."""

    def __init__(
        self,
        accept: AcceptEntries = None,
        trust: TrustedModules = None,
        trusts_packages: bool = True,
    ) -> None:
        settings = read_settings(Path.cwd())
        self._entries = _parse_all(accept, "accept=")
        self._entries += _parse_all(settings.accept, f"{settings.path}, [[tool.gradaudit.accept]]")
        self.trust = Trust(trust, settings, trusts_packages)
        self.aliases: dict[str, str] = {}  # a second name by which an entry may call a parameter

    def reason(
        self,
        rule: str,
        modules: Collection[str] = (),
        parameters: Sequence[str] = (),
        mark: Mark | None = None,
    ) -> str | None:
        """Why a cause is accepted, given its Python modules, all that it reaches, and its mark."""
        names = [[name, self.aliases.get(name, name)] for name in parameters]
        covering = (e.reason for e in self._entries if e.covers(rule, modules, names))
        return self.trust.reason(mark) or next(covering, None)

    def apply(self, finding: Finding, modules: Collection[str], mark: Mark | None) -> None:
        """Make a finding intended if it is accepted. Else say whose mark has not counted."""
        if finding.reason is None:
            finding.reason = self.reason(finding.rule, modules, finding.parameters, mark)
        if finding.reason is not None:
            finding.severity = Severity.INTENDED
        elif mark is not None:
            finding.advice = advice_on_untrusted(mark)


def _parse_all(entries: object, source: str) -> list[_Entry]:
    if entries is None:
        return []
    if isinstance(entries, Mapping | str) or not isinstance(entries, Iterable):
        entries = [entries]
    return [_parse(entry, f"{source} entry {n}") for n, entry in enumerate(entries, start=1)]


def _parse(entry: object, source: str) -> _Entry:
    keys = ("rule", "module", "parameters", "reason")
    if not isinstance(entry, Mapping):
        raise UsageError(f"{source} must map rule, module or parameters, and reason; got {entry!r}")
    for key in entry.keys() - set(keys):
        raise UsageError(f"{source}: {unknown_name('key', key, keys)}")
    for key in ("rule", "reason", *(["module"] if "module" in entry else [])):
        if not isinstance(entry.get(key), str) or not entry[key].strip():
            raise UsageError(f"{source} needs a {key}, as text")
    if entry["rule"] not in RULES:
        raise UsageError(f"{source}: {unknown_name('rule', entry['rule'], RULES)}")
    patterns = entry.get("parameters", ())
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise UsageError(f"{source}: parameters must be a name or a list of names")
    if "module" not in entry and not patterns:
        raise UsageError(f"{source} needs a module or parameters, to say what it accepts")
    return _Entry(entry["rule"], entry["reason"], entry.get("module"), tuple(patterns))
