"""Follows a backward that is run in two parts, as in gradient caching or a pipeline.

The first part ends at a tensor that was cut from the graph, which the tape shows as a detached
path. The finding waits, and is dropped if later calls deliver the very gradient that was held back.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from gradaudit.auditing.examination import Examination
from gradaudit.live.recording import LiveRecording
from gradaudit.live.rollouts import breaks_behind
from gradaudit.live.tracked import Tracked
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import eps
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.reductions import dot, norm
from gradaudit.report.finding import Finding
from gradaudit.tape.graph import Op, Value, ancestors
from gradaudit.tape.record.view import TapeView
from gradaudit.tape.replay.backward import BackwardPass
from gradaudit.tape.replay.point import Point


@dataclass(eq=False)
class _Cut:
    findings: list[Finding]
    step: int
    recording: LiveRecording
    leaves: dict[Value, Tensor]  # their .grad may still grow
    ops: list[Op]  # that made them
    before: dict[Tracked, Tensor]  # the gradients when the first part had run
    is_whole_loss: bool  # no weight got any, so the second part may scale all of it

    def withheld(self) -> dict[str, Tensor | None]:
        seeds = {value: leaf.grad for value, leaf in self.leaves.items() if leaf.grad is not None}
        return dict(BackwardPass(Point(), seeds).weights(self.ops))


class CachedGradients:
    def __init__(self) -> None:
        self._cuts: list[_Cut] = []

    @property
    def is_waiting(self) -> bool:
        return bool(self._cuts)

    def defer(
        self,
        examination: Examination,
        view: TapeView,
        recording: LiveRecording,
        parameters: Mapping[str, Tracked],
        step: int,
    ) -> None:
        """Take out of the examination the findings whose gradient waits in such a tensor."""
        leaves = {v: t for v, t in cut_leaves(view).items() if t.grad is not None}
        if not leaves:
            return
        tape = view.tape
        ops = ancestors(tape.live, leaves)
        upstream = set(ops)
        findings = [
            finding
            for finding in examination.findings
            if (breaks := breaks_behind(finding, examination)) and upstream.issuperset(breaks)
        ]
        examination.findings = [f for f in examination.findings if f not in findings]
        if not findings or any(_ids(cut.leaves) == _ids(leaves) for cut in self._cuts):
            return
        names = {value.name for op in ops for value in op.outputs if value.name}
        before = {parameters[n]: _gradient(parameters[n]) for n in names if n in parameters}
        is_whole_loss = all(weight.stored_grad is None for weight in tape.weights.values())
        recording.holders += 1
        self._cuts.append(_Cut(findings, step, recording, leaves, ops, before, is_whole_loss))

    def drop_delivered(self) -> bool:
        """Drop the findings whose gradient the last backward has delivered. Return whether any."""
        complete = [cut for cut in self._cuts if _is_delivered(cut)]
        for cut in complete:
            self._cuts.remove(cut)
            cut.recording.release()
        for done in complete:  # what came for one micro-batch is not another's
            for cut in self._cuts:
                cut.before.update({p: _gradient(p) for p in done.before if p in cut.before})
        return bool(complete)

    def give_up(self, keys: frozenset[int] | None = None) -> list[tuple[Finding, int]]:
        """Return the findings whose weights are about to step without that gradient, or all."""
        late = [c for c in self._cuts if keys is None or any(p.key in keys for p in c.before)]
        for cut in late:
            self._cuts.remove(cut)
            cut.recording.release()
        return [(finding, cut.step) for cut in late for finding in cut.findings]


def cut_leaves(view: TapeView) -> dict[Value, Tensor]:
    """Return the tensors that depend on weights, and at which autograd's graph begins anew."""
    return {value: leaf for value, leaf in view.other_leaves.items() if value.depends_on_weights}


def _ids(leaves: dict[Value, Tensor]) -> set[int]:
    return set(map(id, leaves.values()))


def _gradient(parameter: Tracked) -> Tensor:
    gradient = parameter.gradient
    gradient = torch.zeros_like(parameter.weight) if gradient is None else gradient
    return Precision.SINGLE.cast(gradient).clone()


def _is_delivered(cut: _Cut) -> bool:
    added = {parameter: _gradient(parameter) - before for parameter, before in cut.before.items()}
    if not any(gradient.any() for gradient in added.values()):
        return False
    withheld = cut.withheld()
    pairs = [
        (got, torch.zeros_like(got) if (due := withheld.get(parameter.name)) is None else due)
        for parameter, got in added.items()
    ]
    if any(got.shape != due.shape for got, due in pairs):  # sharded
        return False
    factor = 1.0
    if cut.is_whole_loss:  # as a trainer divides it for accumulation, or a scaler multiplies it
        square = sum(float(dot(due, due).sum()) for _, due in pairs)
        factor = sum(float(dot(got, due).sum()) for got, due in pairs) / (square or 1.0)
    rounding = max(eps(v.dtype) for op in cut.ops for v in op.outputs if v.depends_on_weights)
    share = max(thresholds.ROUNDINGS_OF_A_KERNEL * rounding, thresholds.SAME_GRADIENT_WITHIN)
    floor = thresholds.SMALLEST_ROW_SHARE * max(norm(got) for got, _ in pairs)
    return factor > 0 and all(
        norm(got - factor * due) <= share * max(norm(got), floor) for got, due in pairs
    )
