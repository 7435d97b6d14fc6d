"""At the end of a watch, one rank gathers the others' reports, and all get the merged one."""

from collections.abc import Callable

from gradaudit.distributed.registry import RankRegistry, wait_until
from gradaudit.numerics import thresholds
from gradaudit.report.merging import absorb
from gradaudit.report.report import Report
from gradaudit.report.unchecked import UncheckedItem, UncheckedKind
from gradaudit.report.unmatched import keep_shared_notes

_MOST_NAMED = 8
_BYTES_IN_A_MESSAGE = 2**22  # torch's store refuses 8 MB, which the digests of a long run exceed


def merged_report(registry: RankRegistry, own: Callable[[], Report], is_patient: bool) -> Report:
    """Return the job's report. A rank that fails is not patient: its launcher waits to end all."""
    store, patience = registry.store, thresholds.PATIENCE_SECONDS
    registry.sign("finished")
    if is_patient:
        wait_until(lambda: registry.count("finished") >= registry.count("present"), patience)
    report = own()
    _send(registry, f"report/{registry.rank}", report)
    registry.sign("reported")
    if not is_patient:
        if registry.size > 1:
            why = "it failed, and did not wait for their reports"
            item = f"the ranks beside rank {registry.rank}: {why}"
            others = set(range(registry.size)) - {registry.rank}
            report.unchecked.append(_missing(item, others))
        return report
    registry.sign("readers")
    wait_until(lambda: registry.count("reported") >= registry.count("finished"), patience)
    if store.add("gatherers", 1) == 1:
        _send(registry, "merged", _gather(registry))
    if wait_until(lambda: registry.has("merged"), patience):
        merged = _receive(registry, "merged")
        absorb(report, merged)
        keep_shared_notes(report, [merged])
    else:
        item = "the other ranks: the one that gathers their reports has gone"
        report.unchecked.append(_missing(item, set(range(registry.size)) - {registry.rank}))
    registry.sign("read")
    if registry.rank == 0:  # the store may live in this process
        wait_until(lambda: registry.count("read") >= registry.count("readers"), patience)
    return report


def _gather(registry: RankRegistry) -> Report:
    merged, reported, present = Report(), registry.signed("reported"), registry.signed("present")
    parts = [_receive(registry, f"report/{rank}") for rank in sorted(reported)]
    for part in parts:
        absorb(merged, part)
    keep_shared_notes(merged, parts)
    if absent := set(range(registry.size)) - present.keys():
        merged.unchecked.append(f"{_ranks(absent)}: not watched")
    if late := present.keys() - reported.keys():
        merged.unchecked.append(
            _missing(f"{_ranks(late)}: dead, or too late for this report", late)
        )
    return merged


def _send(registry: RankRegistry, key: str, report: Report) -> None:
    text = report.to_json().encode()
    starts = range(0, len(text), _BYTES_IN_A_MESSAGE)
    for number, start in enumerate(starts):
        registry.store.set(f"{key}/{number}", text[start : start + _BYTES_IN_A_MESSAGE])
    registry.store.set(key, str(len(starts)))


def _receive(registry: RankRegistry, key: str) -> Report:
    parts = (registry.store.get(f"{key}/{n}") for n in range(int(registry.store.get(key))))
    return Report.load(b"".join(parts).decode())


def _missing(text: str, ranks: set[int]) -> UncheckedItem:
    return UncheckedItem(text, UncheckedKind.MISSING_RANKS, ranks=tuple(sorted(ranks)))


def _ranks(ranks: set[int]) -> str:
    named = ", ".join(map(str, sorted(ranks)[:_MOST_NAMED]))
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {named}{more}"
