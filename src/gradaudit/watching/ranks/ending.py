"""At the end of a watch, one rank gathers the others' reports, and all get the merged one."""

from collections.abc import Callable

from gradaudit.numerics import thresholds
from gradaudit.report.merging import absorb
from gradaudit.report.report import Report
from gradaudit.report.unmatched import keep_shared_notes
from gradaudit.watching.ranks.comparisons import Comparisons
from gradaudit.watching.ranks.roll import Roll, wait_until

_MOST_NAMED = 8


def merged_report(
    roll: Roll, comparisons: Comparisons, own: Callable[[], Report], is_patient: bool
) -> Report:
    """A rank that fails is not patient: its launcher is waiting to end the others."""
    store, patience = roll.store, thresholds.PATIENCE_SECONDS
    roll.sign("finished")
    if is_patient:
        wait_until(lambda: roll.count("finished") >= roll.count("present"), patience)
    comparisons.finish(is_patient)
    report = own()
    store.set(f"report/{roll.rank}", report.to_json())
    roll.sign("reported")
    if not is_patient:
        if roll.size > 1:
            item = (
                f"the ranks beside rank {roll.rank}: it failed, and did not wait for their reports"
            )
            report.unchecked.append(item)
        return report
    roll.sign("readers")
    wait_until(lambda: roll.count("reported") >= roll.count("finished"), patience)
    if store.add("gatherers", 1) == 1:
        store.set("merged", _gather(roll).to_json())
    if wait_until(lambda: roll.has("merged"), patience):
        merged = Report.load(store.get("merged").decode())
        absorb(report, merged)
        keep_shared_notes(report, [merged])
    else:
        report.unchecked.append("the other ranks: the one that gathers their reports has gone")
    roll.sign("read")
    if roll.rank == 0:  # the store may live in this process
        wait_until(lambda: roll.count("read") >= roll.count("readers"), patience)
    return report


def _gather(roll: Roll) -> Report:
    merged, reported, present = Report(), roll.signed("reported"), roll.signed("present")
    parts = [Report.load(roll.store.get(f"report/{rank}").decode()) for rank in sorted(reported)]
    for part in parts:
        absorb(merged, part)
    keep_shared_notes(merged, parts)
    if absent := set(range(roll.size)) - present.keys():
        merged.unchecked.append(f"{_ranks(absent)}: not watched")
    if late := present.keys() - reported.keys():
        merged.unchecked.append(f"{_ranks(late)}: dead, or too late for this report")
    return merged


def _ranks(ranks: set[int]) -> str:
    named = ", ".join(map(str, sorted(ranks)[:_MOST_NAMED]))
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank{'s' * (len(ranks) > 1)} {named}{more}"
