"""``diff``: what moved between two checkpoints, and whether the data explains it."""

from gradaudit.auditing.running_watches import unwatched
from gradaudit.diffing import adapters
from gradaudit.diffing.checkpoint import (
    Checkpoint,
    Source,
    open_checkpoint,
    with_matching_names,
)
from gradaudit.diffing.embeddings import IdleRows
from gradaudit.diffing.movement import comparable, measure
from gradaudit.diffing.tokens import Tokens, special_tokens, token_ids
from gradaudit.report.acceptance import Acceptance, AcceptEntries
from gradaudit.report.errors import UsageError
from gradaudit.report.finding import Severity
from gradaudit.report.report import Coverage, Report


@unwatched()
def diff(
    before: Source, after: Source, used_tokens: object = None, *, accept: AcceptEntries = None
) -> Report:
    """Compare two checkpoints, and flag embedding rows that moved although no data used them.

    Each is a safetensors file, a Hugging Face folder, a PEFT adapter, a PyTorch state dict on disk
    or one in memory. ``used_tokens`` holds the token ids of the training data, or names a file of
    them. Without it, or with tied embeddings, the verdict is inconclusive.
    """
    return compare(before, after, Tokens(token_ids(used_tokens)), accept)


def compare(before: Source, after: Source, tokens: Tokens, accept: AcceptEntries = None) -> Report:
    acceptance = Acceptance(accept)
    old, new = open_checkpoint(before, "before"), open_checkpoint(after, "after")
    with_matching_names(old, new)
    if adapters.is_adapter(new) and not adapters.is_adapter(old):
        new = adapters.applied(new, old)
    _require_related(old, new)
    report = Report(coverage=Coverage("idle embedding rows"))
    names = dict.fromkeys([*new.tensors, *old.tensors])
    report.movement = [
        measure(name, old.tensors.get(name), new.tensors.get(name)) for name in names
    ]
    if not tokens.used:
        report.unchecked.append(
            "idle rows: no used tokens were given; pass --used-tokens, or --data and --tokenizer"
        )
        return report
    special = (tokens.special | special_tokens(new, report.coverage.notes)) - tokens.used
    if special:
        report.coverage.notes.append(
            f"{len(special):,} special and chat-template tokens count as used"
        )
    IdleRows(old, new, tokens.used, special).judge(report)
    for finding in report.findings:
        finding.reason = acceptance.reason(finding.rule, (), finding.parameters)
        finding.severity = Severity.INTENDED if finding.reason else finding.severity
    return report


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
