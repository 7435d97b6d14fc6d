"""Warns of what stands out among the tensors of two checkpoints. It needs no data."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import median

from gradaudit.diffing.checkpoint import Checkpoint
from gradaudit.diffing.stored import Stored
from gradaudit.report.finding import Box, Finding, Severity, some_of
from gradaudit.report.report import Movement

_TIMES_ITS_SIZE = 10.0
_TIMES_ITS_PEERS = 30.0  # a rate that decays by layer spreads them by about ten
_TIMES_OTHER_ROWS, _FEWEST_ROWS = 5.0, 32
_LEAST_SHARE = 0.5  # of its own size. A smaller change is fine-tuning, whatever the others did
# A batch norm's statistics follow the data, by any factor. A file tells them only by their names.
_STATISTICS = re.compile(r"running_(mean|var)$")


def outlier_findings(
    movements: Sequence[Movement], after: Checkpoint, explained: Mapping[str, Collection[int]]
) -> Iterator[Finding]:
    """``explained`` has the rows of each tensor that were trained, or are reported already."""
    by_memory: dict[Stored, Movement] = {}  # tied weights count once, under the table's name
    for tensor in sorted(movements, key=lambda tensor: tensor.name not in explained):
        if tensor.change is not None:
            by_memory.setdefault(after.tensors[tensor.name], tensor)
    judged = [
        tensor
        for tensor in by_memory.values()
        if math.prod(tensor.shape)
        if after.tensors[tensor.name].dtype.is_floating_point
        if not _STATISTICS.search(tensor.name)
    ]
    peers: dict[str, list[Movement]] = defaultdict(list)
    for tensor in judged:
        peers[_kind(tensor.name)].append(tensor)
    moved = sorted(_typical_change(tensor) for tensor in judged if tensor.change)
    usual = median(moved[:-1] or [0.0])
    tensors, rows = [], []
    for tensor in (each for each in judged if each.relative):
        outlying = _outlying_rows(tensor)
        if own := [row for row in outlying if row not in explained.get(tensor.name, ())]:
            rows.append((tensor, own))
        elif not outlying and _stands_out(tensor, peers[_kind(tensor.name)], usual):
            tensors.append(tensor)
    if tensors:
        yield _finding_for_tensors(sorted(tensors, key=lambda tensor: -(tensor.relative or 0)))
    for tensor, own in rows:
        yield _finding_for_rows(tensor, own)


def missing_findings(
    movements: Sequence[Movement], before: Checkpoint, after: Checkpoint
) -> Iterator[Finding]:
    """Warn of removed tensors, unless a new head, a tie or a way of saving explains them."""
    remaining = {_kind(name) for name in after.tensors}
    removed = [tensor for tensor in movements if tensor.status == "removed"]
    kinds = Counter(_kind(tensor.name) for tensor in removed)
    architectures = [side.config.get("architectures") for side in (before, after)]
    has_new_head = any(tensor.status == "added" for tensor in movements)
    has_new_head |= all(architectures) and architectures[0] != architectures[1]
    missing = [
        tensor
        for tensor in removed
        if before.tensors[tensor.name].dtype.is_floating_point
        if (kind := _kind(tensor.name)) in remaining
        or not (has_new_head or kinds[kind] > 1 or _has_a_twin(tensor.name, before, after))
    ]
    if missing:
        regions = {tensor.name: [_whole(tensor)] for tensor in missing}
        message = f"the later checkpoint lacks {some_of(list(regions))}"
        finding = _warning("missing-tensor", message, regions)
        finding.advice = "a loader that is not strict leaves such weights random"
        yield finding


def notes_on_names(movements: Sequence[Movement]) -> Iterator[str]:
    for status in ("added", "removed", "reshaped"):
        if names := [tensor.name for tensor in movements if tensor.status == status]:
            yield f"{status}: {some_of(names)}"


def _kind(name: str) -> str:
    """Return what a tensor's name has in common with its like in other layers."""
    return re.sub(r"\d+", "#", name)


def _typical_change(tensor: Movement) -> float:
    return (tensor.change or 0.0) / math.sqrt(math.prod(tensor.shape))


def _stands_out(tensor: Movement, peers: list[Movement], usual: float) -> bool:
    """A tensor that began near zero outgrows its size honestly, but moves no more than others."""
    relative, change = tensor.relative or 0.0, _typical_change(tensor)
    if relative > _TIMES_ITS_SIZE and change > _TIMES_ITS_SIZE * usual:
        return True
    if relative < _LEAST_SHARE or len(peers) < 2:
        return False
    others = median(_typical_change(peer) for peer in peers if peer is not tensor)
    return change > _TIMES_ITS_PEERS * (others or usual)


def _outlying_rows(tensor: Movement) -> list[int]:
    """The last of the most moved rows stands for all others."""
    if len(tensor.shape) < 2 or tensor.shape[0] < _FEWEST_ROWS:
        return []
    row_size = (tensor.change or 0.0) / (tensor.relative or 1.0) / math.sqrt(tensor.shape[0])
    others = tensor.top_rows[-1][1] if tensor.rows_moved > len(tensor.top_rows) else 0.0
    least = max(_TIMES_OTHER_ROWS * others, _LEAST_SHARE * row_size)
    return [row for row, change in tensor.top_rows if change > least]


def _has_a_twin(name: str, before: Checkpoint, after: Checkpoint) -> bool:
    """Return whether it was tied to a tensor that remains. Files leave one of those out."""
    own = before.tensors[name]
    alike = (t for n, t in before.tensors.items() if n in after.tensors and t.shape == own.shape)
    first = own.rows(0, 1) if own.length else None
    return len(own.shape) > 1 and any(
        first is None or other.rows(0, 1).float().equal(first.float()) for other in alike
    )


def _finding_for_tensors(tensors: list[Movement]) -> Finding:
    regions = {tensor.name: [_whole(tensor)] for tensor in tensors}
    message = f"{some_of(list(regions))} moved far beyond the other tensors"
    finding = _warning("outlier", message, regions)
    finding.evidence = f"{tensors[0].name} moved by {tensors[0].relative:.3g} times its own size"
    return finding


def _finding_for_rows(tensor: Movement, rows: list[int]) -> Finding:
    boxes = [((row, row + 1), *_whole(tensor)[1:]) for row in sorted(rows)]
    which = f"row{'s' * (len(rows) > 1)} {', '.join(map(str, sorted(rows)))}"
    message = f"{which} of {tensor.name} moved far beyond its other rows"
    finding = _warning("outlier", message, {tensor.name: boxes})
    finding.evidence = f"the change has a norm of {dict(tensor.top_rows)[rows[0]]:.3g}"
    return finding


def _whole(tensor: Movement) -> Box:
    return tuple((0, size) for size in tensor.shape)


def _warning(rule: str, message: str, regions: dict[str, list[Box]]) -> Finding:
    return Finding(rule, Severity.WARNING, message, list(regions), regions)
