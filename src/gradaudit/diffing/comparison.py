"""``diff``: what moved between two checkpoints, and whether the data explains it."""

import os

from gradaudit.auditing.running_watches import unwatched
from gradaudit.diffing import adapters
from gradaudit.diffing.checkpoint import Checkpoint, Source, open_checkpoint
from gradaudit.diffing.embeddings import IdleTableRows
from gradaudit.diffing.movement import Measurement, comparable
from gradaudit.diffing.names import match_names
from gradaudit.diffing.non_finite import non_finite_findings
from gradaudit.diffing.outliers import missing_findings, notes_on_names, outlier_findings
from gradaudit.diffing.token_lists import token_ids
from gradaudit.diffing.tokens import Tokens, special_tokens
from gradaudit.report.acceptance import Acceptance, AcceptEntries
from gradaudit.report.errors import UsageError
from gradaudit.report.finding import Severity, some_of
from gradaudit.report.report import Coverage, Report, ReportOrigin


@unwatched()
def diff(
    before: Source, after: Source, used_tokens: object = None, *, accept: AcceptEntries = None
) -> Report:
    """Compare two checkpoints, and flag embedding rows that moved although no data used them.

    Each is a safetensors file, a Hugging Face folder or name, a PEFT adapter, a module, or a state
    dict on disk or in memory. ``used_tokens`` holds the token ids of the training data, or names a
    file of them. Without it, or with tied embeddings, the verdict is inconclusive. A weight that
    has become NaN or infinite is an error. A tensor that is missing, or that moved far beyond the
    others, is a warning.
    """
    tokens = Tokens(token_ids(used_tokens))
    if isinstance(used_tokens, str | os.PathLike):
        tokens.sources["used tokens"] = str(used_tokens)
    return compare(before, after, tokens, accept)


def compare(before: Source, after: Source, tokens: Tokens, accept: AcceptEntries = None) -> Report:
    acceptance = Acceptance(accept)
    old, new = open_checkpoint(before, "before"), open_checkpoint(after, "after")
    if adapters.is_adapter(new) and not adapters.is_adapter(old):
        new = adapters.Merge(new, old).result()
    else:
        match_names(old, new)
    _require_related(old, new)
    inputs = {"before": _described(before), "after": _described(after), **tokens.sources}
    report = Report(coverage=Coverage(), origin=ReportOrigin.here(inputs))
    report.coverage.notes += dict.fromkeys([*old.notes, *new.notes, *tokens.notes])
    names = dict.fromkeys([*new.tensors, *old.tensors])
    measured = [Measurement(name, old.tensors.get(name), new.tensors.get(name)) for name in names]
    report.movement = [measurement.movement for measurement in measured]
    report.findings += non_finite_findings(measured)
    tables = _judge_idle_rows(old, new, tokens, report)
    explained = {name: set(rows) for name, rows in new.trained_rows.items()}
    explained |= tables.explained_rows
    report.findings += outlier_findings(report.movement, new, explained)
    report.findings += missing_findings(report.movement, old, new)
    report.coverage.notes += notes_on_names(report.movement)
    report.coverage.scope = _scope(report, tables.judged)
    for finding in report.findings:
        finding.reason = acceptance.reason(finding.rule, (), finding.parameters)
        finding.severity = Severity.INTENDED if finding.reason else finding.severity
    report.findings.sort(key=lambda finding: list(Severity).index(finding.severity))
    acceptance.note_unmatched(report)
    return report


def _judge_idle_rows(
    old: Checkpoint, new: Checkpoint, tokens: Tokens, report: Report
) -> IdleTableRows:
    if not tokens.used:
        report.unchecked.append(
            "idle rows: no used tokens were given; pass --used-tokens, or --data and --tokenizer"
        )
        return IdleTableRows(old, new, (), ())
    special = (tokens.special | special_tokens(new, tokens, report.coverage.notes)) - tokens.used
    if special:
        report.coverage.notes.append(
            f"{len(special):,} special and chat-template tokens count as used"
        )
    tables = IdleTableRows(old, new, tokens.used, special)
    tables.judge(report)
    return tables


def _scope(report: Report, tables: list[str]) -> str:
    """Say what the verdict is about. The counts that follow it are those of the idle rows."""
    moved = sum(tensor.status != "same" for tensor in report.movement)
    changed = f"only NaN and outliers in the {moved:,} tensor{'s' * (moved != 1)} that changed"
    return f"{changed}; {f'idle rows of {some_of(tables)}' if tables else 'no idle rows'}"


def _described(source: Source) -> str:
    is_path = isinstance(source, str | os.PathLike)
    return str(source) if is_path else f"{type(source).__name__} in memory"


def _require_related(old: Checkpoint, new: Checkpoint) -> None:
    shared = old.tensors.keys() & new.tensors.keys()
    fitting = [name for name in shared if comparable(old.tensors[name], new.tensors[name])]
    matrices = [name for name in shared if len(new.tensors[name].shape) > 1]
    if not shared:
        problem = "they have no tensor name in common"
    elif not fitting or 2 * len(set(matrices) & set(fitting)) < len(matrices):
        problem = "most of the tensors that they share differ in shape"
    else:
        return
    raise UsageError(f"{old.label} and {new.label} are unrelated: {problem}")
