"""Follows each ``.grad`` from the backward that made it to the step that uses it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradaudit.numerics import thresholds
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import dot, is_non_finite, norm
from gradaudit.numerics.tensors import same_bits
from gradaudit.report.finding import Severity
from gradaudit.tape.origin import Origin
from gradaudit.watching.inventory import instances_of, local
from gradaudit.watching.ranks import Ranks
from gradaudit.watching.rescaling import beyond_rescaling
from gradaudit.watching.run_log import RunLog

_SUMMARIES = {
    "edited": "the gradient of {weights} was changed between backward and the step",
    "dropped": "the gradient of {weights} was cleared between backward and the step",
    "kept": "the gradient that an earlier step already used joins this one, for {weights}",
    "leftover": "gradients left by another optimizer's loss join this step, for {weights}",
    "unaveraged": "the ranks step with different gradients for {weights}",
}
_ADVICE = {
    "dropped": "call zero_grad() before backward or after the step",
    "kept": "zero_grad() is missing",
    "leftover": "call zero_grad() just before this optimizer's own backward",
    "unaveraged": "call the DistributedDataParallel wrapper, not the module inside it",
}


@dataclass
class _History:
    """One parameter's gradient since it was last cleared."""

    produced: Tensor | None = None  # what the last backward left
    source: Origin | None = None  # the backward call that last added to it
    used: bool = False  # its own optimizer has stepped with it
    bystander: bool = False  # another optimizer has stepped since it was added to
    clipped: bool = False
    faults: dict[str, tuple[Tensor, Origin | None]] = field(default_factory=dict)


class GradientCheck:
    covers = "gradients between backward and step"

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._histories: dict[str, _History] = {}
        self._before: dict[str, Tensor] = {}
        self._replicated: set[int] | None = None
        self._saw_backward = False

    def forget(self) -> None:
        self._histories, self._before, self._saw_backward = {}, {}, False

    def before_backward(self, parameters: Mapping[str, Tensor]) -> None:
        self._before, self._saw_backward = {}, True
        for name, parameter in parameters.items():
            gradient, history = _gradient(parameter), self._histories.get(name)
            if gradient is None or not gradient.any():
                self._histories.pop(name, None)
                continue
            self._before[name] = gradient.clone()
            if history is not None and history.used:
                history.faults["kept"] = (gradient != 0, None)
        # Between the backward calls of one step, only clipping may change a gradient.
        pending = {n: parameters[n] for n in self._before if n in self._histories}
        self._note_edits({n: p for n, p in pending.items() if not self._histories[n].used})

    def after_backward(
        self, parameters: Mapping[str, Tensor], source: Origin, delivered: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Return what this backward added. ``delivered`` holds what a tape saw arrive, if any."""
        added: dict[str, Tensor] = {}
        if not self._saw_backward:
            return added  # what it began from is not known
        for name, parameter in parameters.items():
            gradient, before = _gradient(parameter), self._before.get(name)
            if gradient is None or (before is not None and same_bits(gradient, before)):
                continue
            history = self._histories.setdefault(name, _History())
            moved_on = history.source is not None and history.source.calls() != source.calls()
            if before is not None and history.bystander and moved_on and not history.used:
                history.faults["leftover"] = (before != 0, history.source)
            added[name] = gradient if before is None else gradient - before
            history.produced = gradient.clone()
            if name in delivered:  # a hook may edit .grad before backward returns
                history.produced = delivered[name] + (0 if before is None else before)
            history.source, history.used, history.bystander = source, False, False
        self._before = {}
        return added

    def clipped(self, names: list[str | None]) -> None:
        for name in names:
            if name in self._histories:
                self._histories[name].clipped = True

    def excuse_edits(self, parameters: Mapping[str, Tensor], step: int, inside: bool) -> None:
        """At the borders of an ``intended`` block, so that it answers for its own edits alone."""
        pending = {
            n: p
            for n, p in parameters.items()
            if n in self._histories and not self._histories[n].used
        }
        self._note_edits(pending)
        if inside:
            self._report(pending, step, ("edited", "dropped"))

    def before_update(
        self, parameters: Mapping[str, Tensor], step: int, ranks: Ranks | None, finite_loss: bool
    ) -> None:
        gradients = {n: g for n, p in parameters.items() if (g := _gradient(p)) is not None}
        self._log.covered("non-finite", step)
        spoiled = AffectedWeights()
        for name, gradient in gradients.items():
            if finite_loss and is_non_finite(gradient):
                spoiled.add(name, ~gradient.isfinite())
        if spoiled.regions:
            summary = "the loss is finite, yet the step uses NaN or infinity for {weights}"
            self._log.observe(spoiled.finding("non-finite", Severity.ERROR, summary), step)
        if not self._saw_backward:
            return  # the checks came on between another optimizer's step and this one
        histories = {name: self._histories[name] for name in parameters if name in self._histories}
        if all(h.used for h in histories.values()) and any(g.any() for g in gradients.values()):
            for name in histories:
                del self._histories[name]
            self._log.unchecked.mark("a step with gradients that no backward() left there", step)
            return
        self._log.covered("gradient-changed", step)
        for name, gradient in gradients.items():
            history = self._histories.get(name)
            if history is None and gradient.any():
                self._histories[name] = _History(torch.zeros_like(gradient))
        fresh = {
            n: parameters[n]
            for n in parameters
            if n in self._histories and not self._histories[n].used
        }
        produced = {name: self._histories[name].produced for name in fresh}
        self._note_edits(fresh)
        if ranks is not None:
            self._compare_ranks(ranks, fresh, produced, step)
        self._report(parameters, step)

    def after_update(self, stepped: Mapping[str, Tensor]) -> None:
        for name, history in self._histories.items():
            history.used, history.bystander = history.used or name in stepped, True
            if name in stepped:
                history.produced, history.clipped = None, False

    def _note_edits(self, parameters: Mapping[str, Tensor]) -> None:
        pairs = {}
        for name, parameter in parameters.items():
            produced, gradient = self._histories[name].produced, _gradient(parameter)
            if produced is not None and gradient is not None and not is_non_finite(produced):
                pairs[name] = (produced, gradient)
            elif produced is not None and gradient is None and produced.any():
                self._histories[name].faults["dropped"] = (produced != 0, None)
                self._histories[name].produced = None
        clipped = {name for name in pairs if self._histories[name].clipped}
        for name, mask in beyond_rescaling(pairs, clipped):
            if mask.any():
                self._histories[name].faults["edited"] = (mask, None)
            self._histories[name].produced = pairs[name][1].clone()

    def _report(
        self, parameters: Mapping[str, Tensor], step: int, kinds: Iterable[str] = tuple(_SUMMARIES)
    ) -> None:
        for kind in kinds:
            faults = {
                name: self._histories[name].faults.pop(kind)
                for name in parameters
                if name in self._histories and kind in self._histories[name].faults
            }
            self._announce(kind, faults, step)

    def _announce(
        self, kind: str, faults: Mapping[str, tuple[Tensor, Origin | None]], step: int
    ) -> None:
        if not faults:
            return
        affected = AffectedWeights()
        for name, (mask, _) in faults.items():
            affected.add(name, mask)
        origin = next(iter(faults.values()))[1]
        locations = origin.locations() if origin else []
        finding = affected.finding("gradient-changed", Severity.ERROR, _SUMMARIES[kind], locations)
        finding.advice, finding.label = (
            _ADVICE.get(kind, ""),
            "this backward left them" if origin else "",
        )
        self._log.observe(finding, step, kind)

    def _compare_ranks(
        self,
        ranks: Ranks,
        parameters: Mapping[str, Tensor],
        produced: Mapping[str, Tensor | None],
        step: int,
    ) -> None:
        """An edit may be a hand-written average, which only all ranks together can tell."""
        if self._replicated is None:
            wrappers = instances_of(DistributedDataParallel)
            whole = [
                w for w in wrappers if w.process_group.size() == torch.distributed.get_world_size()
            ]
            self._replicated = {id(p) for wrapper in whole for p in wrapper.parameters()}
        sketches, edits = {}, {}
        for name, parameter in parameters.items():
            gradient, before = _gradient(parameter), produced[name]
            if gradient is not None and before is not None and not hasattr(parameter, "to_local"):
                sketches[name] = [*_sketch(gradient), *_sketch(before)]
                if "edited" in self._histories[name].faults:
                    edits[name] = self._histories[name].faults.pop("edited")
        if sketches:
            replicated = {n: p for n, p in parameters.items() if id(p) in self._replicated}
            judge = partial(self._judge_ranks, step, replicated, edits)
            ranks.compare(f"gradients/{step}/{next(iter(parameters))}", sketches, judge)

    def _judge_ranks(
        self,
        step: int,
        replicated: Mapping[str, Tensor],
        edits: Mapping[str, tuple[Tensor, Origin | None]],
        sketches: list[dict[str, list[float]]],
    ) -> None:
        apart, edited = {}, {}
        for name in [*replicated, *edits]:
            if not all(name in sketch for sketch in sketches):
                continue
            table = torch.tensor(
                [sketch[name] for sketch in sketches], dtype=torch.float64, device="cpu"
            )
            final, before = table.chunk(2, dim=1)
            alike = norm(final - final[0]) <= thresholds.RANKS_AGREE_WITHIN * norm(final)
            if name in edits and not (alike and _parallel(final[0], before.mean(0))):
                edited[name] = edits[name]
            elif name in replicated and not alike:
                apart[name] = (torch.ones_like(replicated[name], dtype=torch.bool), None)
        self._announce("edited", edited, step)
        self._announce("unaveraged", apart, step)


def _gradient(parameter: Tensor) -> Tensor | None:
    return None if parameter.grad is None else local(parameter.grad)


def _sketch(gradient: Tensor) -> list[float]:
    return [
        float(dot(gradient, draw(gradient, seed)).sum()) for seed in range(thresholds.SKETCH_SIZE)
    ]


def _parallel(first: Tensor, second: Tensor) -> bool:
    return float(first @ second) >= (1 - thresholds.RANKS_AGREE_WITHIN) * norm(first) * norm(second)
