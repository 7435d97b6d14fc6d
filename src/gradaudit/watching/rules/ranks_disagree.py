"""The ranks step with different gradients, or one edits its gradient other than by averaging.

Ranks exchange a few random projections. The answer comes when all have posted theirs, so a fault
is reported on a later step than its own.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradaudit.numerics import thresholds
from gradaudit.numerics.reductions import norm
from gradaudit.report.finding import Severity
from gradaudit.watching import events
from gradaudit.watching.fault import Fault
from gradaudit.watching.inventory import instances_of
from gradaudit.watching.ranks import sketch
from gradaudit.watching.rules.protocol import Context, Rule
from gradaudit.watching.step_record import StepRecord
from gradaudit.watching.tracked import Masks, Tracked


class RanksDisagree(Rule):
    covers = "gradients across ranks"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._replicated: set[int] | None = None
        self._posted = -1

    def before_update(self, record: StepRecord) -> Iterable[Fault]:
        ranks = self.context.ranks
        if ranks is None or not record.on_all_ranks or record.step == self._posted:
            return ()
        self._posted = record.step
        produced = {key: s for b in record.applied for key, s in b.sketches.items()}
        compared = [p for p in record.parameters if p.key in produced]
        sketches = {
            p.name: [*sketch(gradient), *produced[p.key]]
            for p in compared
            if (gradient := p.gradient) is not None
        }
        edits = record.all(events.GradientEdited)
        if sketches:
            replicated = [p for p in compared if p.key in self._replicated_keys()]
            judge = partial(self._judge, record.step, replicated, edits)
            ranks.compare(f"gradients/{record.step}/{record.parameters[0].name}", sketches, judge)
        # A shard is this rank's alone, so no average explains an edit of it.
        return self._edits_of(edits, lambda parameter: parameter.name not in sketches)

    def after_update(self, record: StepRecord) -> Iterable[Fault]:
        if self.context.ranks is not None:
            self.context.ranks.poll()
        return ()

    def _replicated_keys(self) -> set[int]:
        if self._replicated is None:
            everyone = torch.distributed.get_world_size()
            wrappers = instances_of(DistributedDataParallel)
            whole = [wrapper for wrapper in wrappers if wrapper.process_group.size() == everyone]
            self._replicated = {id(p) for wrapper in whole for p in wrapper.parameters()}
        return self._replicated

    def _edits_of(
        self, edits: list[events.GradientEdited], is_fault: Callable[[Tracked], bool]
    ) -> Iterator[Fault]:
        for edit in edits:
            if masks := {p: mask for p, mask in edit.parameters.items() if is_fault(p)}:
                yield Fault.of_gradient_edit(replace(edit, parameters=masks))

    def _judge(
        self,
        step: int,
        replicated: list[Tracked],
        edits: list[events.GradientEdited],
        sketches: list[dict[str, list[float]]],
    ) -> None:
        alike, averaged = {}, {}
        for name in set.intersection(*map(set, sketches)):
            rows = [of_rank[name] for of_rank in sketches]
            final, produced = torch.tensor(rows, dtype=torch.float64, device="cpu").chunk(2, dim=1)
            alike[name] = not norm(final - final[0]) > thresholds.RANKS_AGREE_WITHIN * norm(final)
            averaged[name] = alike[name] and _is_parallel(final[0], produced.mean(0))
        faults = list(self._edits_of(edits, lambda p: not averaged.get(p.name, True)))
        edited = {parameter for fault in faults for parameter in fault.parameters}
        if apart := [p for p in replicated if not alike.get(p.name, True) and p not in edited]:
            summary = "the ranks step with different gradients for {weights}"
            advice = "call the DistributedDataParallel wrapper, not the module inside it"
            masks: Masks = dict.fromkeys(apart)
            faults.append(Fault("gradient-changed", Severity.ERROR, summary, masks, advice=advice))
        for fault in faults:
            self.context.log.observe(fault, step)


def _is_parallel(first: Tensor, second: Tensor) -> bool:
    return float(first @ second) >= (1 - thresholds.RANKS_AGREE_WITHIN) * norm(first) * norm(second)
