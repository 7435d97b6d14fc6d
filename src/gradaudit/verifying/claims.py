"""The three claims that ``verify`` checks: whose weights, from which base, and how trained."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from gradaudit.diffing.checkpoint import Checkpoint
from gradaudit.report.finding import Severity, some_of
from gradaudit.report.provenance import Provenance, Snapshot, WeightHistory
from gradaudit.report.report import Report
from gradaudit.verifying.matching import Match, Matcher

_NO_PROVENANCE = "the report names no weights: it is not of a run, or is older than gradaudit 0.3"
_NO_DIGESTS = "the report has no digests: the run took no step, or was not given path= or --json"


class Answer(Enum):
    """From the best to the worst."""

    YES = "verified"
    UNKNOWN = "cannot say"
    NO = "not verified"


@dataclass(frozen=True)
class Claim:
    subject: str
    answer: Answer
    reason: str


class _Candidate(NamedTuple):
    history: WeightHistory
    snapshot: Snapshot
    match: Match
    is_adapter: bool

    @property
    def lacking(self) -> list[str]:
        """The tensors that training has changed, and that the file does not have."""
        first = set(self.history.snapshots[0].digests)
        return [name for name, own in self.match.absent.items() if not first.issuperset(own)]

    @property
    def faults(self) -> int:
        return len(self.match.different) + len(self.match.foreign) + len(self.lacking)


def check_claims(checkpoint: Checkpoint, report: Report, base: Checkpoint | None) -> list[Claim]:
    provenance = report.provenance
    if provenance is None:
        return [Claim("weights", Answer.UNKNOWN, _NO_PROVENANCE)]
    matcher = Matcher(checkpoint, is_base=False)
    candidates = [
        _Candidate(history, snapshot, matcher.match(snapshot), bool(checkpoint.adapter))
        for history in provenance.weights
        for snapshot in history.snapshots[1:]
        if snapshot.digests
    ]
    if not candidates:
        gaps = (each.gap for history in provenance.weights for each in history.snapshots)
        why = next(filter(None, gaps), "the run had not ended" if provenance.weights else "")
        return [Claim("weights", Answer.UNKNOWN, why or _NO_DIGESTS), _training(report, provenance)]
    best = min(
        reversed(candidates),
        key=lambda each: (each.faults, len(each.match.unknown), bool(each.snapshot.gap)),
    )
    claims = [_weights(best), _training(report, provenance)]
    if base is not None:
        claims.insert(1, _base(base, best.history.snapshots[0]))
    return claims


def worst(claims: list[Claim]) -> Answer:
    return max((claim.answer for claim in claims), key=list(Answer).index)


def _weights(best: _Candidate) -> Claim:
    match, snapshot, last = best.match, best.snapshot, best.history.snapshots[-1]
    if best.faults:
        kinds = (
            ("differ", match.different),
            ("not in the run", match.foreign),
            ("trained, but not in the file", best.lacking),
        )
        named = "; ".join(f"{kind}: {some_of(names)}" for kind, names in kinds if names)
        is_near = not match.matched.issubset(best.history.snapshots[0].digests)
        is_complete = last.moment == "end" and not (last.gap or best.history.dropped)
        if match.foreign and best.lacking and not match.different and best.is_adapter:
            why = f"the adapter is saved in another form than the run held it in; {named}"
            return Claim("weights", Answer.UNKNOWN, why)
        if is_near or is_complete:
            return Claim("weights", Answer.NO, f"against the nearest, {snapshot.title}: {named}")
        why = last.gap or "the report does not have all of the run's moments"
        return Claim("weights", Answer.UNKNOWN, f"they are none that the run has hashed, but {why}")
    if match.unknown:
        return Claim("weights", Answer.UNKNOWN, _why_unknown(match))
    if not match.same:
        return Claim("weights", Answer.NO, "the file holds no tensor of the run")
    same = f"{_tensors(len(match.same))} as at {snapshot.title}"
    if snapshot.gap:
        return Claim("weights", Answer.UNKNOWN, f"{same}, but {snapshot.gap}")
    rest = (
        f"; {len(match.absent):,} that did not change are not in the file" if match.absent else ""
    )
    return Claim("weights", Answer.YES, same + rest)


def _base(base: Checkpoint, start: Snapshot) -> Claim:
    if not start.digests:
        return Claim("base", Answer.UNKNOWN, start.gap)
    match = Matcher(base, is_base=True).match(start)
    sizes = {digest.name: math.prod(digest.shape) for digest in start.digests}
    others = sum(sizes[own[0].name] for own in match.absent.values())
    if match.different:
        return Claim("base", Answer.NO, f"the run began with other {some_of(match.different)}")
    if match.elements <= others or len(match.same) + len(match.unknown) == 0:
        return Claim("base", Answer.NO, "it is another model than the one that the run began with")
    if match.unknown:
        return Claim("base", Answer.UNKNOWN, _why_unknown(match))
    new = [own[0].name for own in match.absent.values()]
    rest = f"; the run added {len(new):,}, such as {new[-1]}" if new else ""
    return Claim("base", Answer.YES, f"{_tensors(len(match.same))} as at {start.title}{rest}")


def _training(report: Report, provenance: Provenance) -> Claim:
    errors = [finding for finding in report.findings if finding.severity is Severity.ERROR]
    if errors and not report.is_kept_from_weights:
        breach, first = provenance.breach, min(errors, key=lambda error: error.step or 0)
        step, why = (breach.step, breach.reason) if breach else (first.step or 0, first.message)
        how = "the guard did not keep" if provenance.guard else "no guard kept"
        return Claim("run", Answer.NO, f"{how} the error at step {step:,} from the weights; {why}")
    if report.unchecked or report.run is None or not report.run.finished:
        item = next(iter(report.unchecked), "the end of the run")
        return Claim("run", Answer.UNKNOWN, f"not checked: {item}")
    if provenance.self_excused:
        why = f"{some_of(provenance.self_excused)} marked its own mismatch as intended"
        return Claim("run", Answer.UNKNOWN, f"{why}; use a guard, or name it in trust")
    outcome = "it was consistent"
    if errors:
        rules = some_of(error.rule for error in errors)
        outcome = f'the guard ("{provenance.guard}") kept every error from the weights: {rules}'
    accepted = [f.rule for f in report.findings if f.severity is Severity.INTENDED]
    return Claim("run", Answer.YES, outcome + (f"; accepted: {some_of(accepted)}" * bool(accepted)))


def _why_unknown(match: Match) -> str:
    return f"{some_of(match.unknown)} cannot be compared: {next(iter(match.unknown.values()))}"


def _tensors(count: int) -> str:
    return "1 tensor is" if count == 1 else f"{count:,} tensors are"
