"""Audits compiled code by running it once more, eagerly and on copies of the weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.examination import Examination, examine
from gradaudit.auditing.loss import Loss
from gradaudit.numerics import thresholds
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.numerics.noise import Difference, eps, jitter_amplitude
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import norm
from gradaudit.report.finding import Severity
from gradaudit.tape.graph import Kind, Tape, Value, is_compiled
from gradaudit.tape.operators import has_dropout, traits_of
from gradaudit.torch_api import private
from gradaudit.torch_api.interrupts import call_interruptibly
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.torch_api.training_hooks import substituted
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.live_recording import CompiledCall, LiveRecording
from gradaudit.watching.run_log import RunLog


class EagerRerun:
    """The step's compiled calls, weighted by the gradients that they really received."""

    def __init__(self, recording: LiveRecording, outer: Analysis, inventory: Inventory) -> None:
        self._outer, self._inventory = outer, inventory
        self._calls: list[tuple[CompiledCall, dict[int, Tensor]]] = []
        # What compiled code stashed elsewhere cannot be found again in the eager call.
        self._stashed = (
            recording.builder.function_calls.compiled_outputs & outer.rederivation.gradients.keys()
        )
        for call in recording.compiled_calls:
            grad_outputs = {}
            for index, leaf in enumerate(private.tree_leaves(call.result)):
                if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                    value = recording.builder.edges.get((leaf.grad_fn, leaf.output_nr))
                    if value is not None and value in self._stashed:
                        self._stashed.remove(value)
                        grad_outputs[index] = outer.rederivation.gradients[value]
            self._calls += [(call, grad_outputs)] if grad_outputs else []

    def examine(self, log: RunLog, step: int) -> Examination | None:
        if self._stashed:
            log.unchecked.mark("a tensor that compiled code hands out without returning it", step)
        if not self._calls:
            return None
        if any(hasattr(p, "to_local") for p in self._inventory.parameters.values()):
            log.unchecked.mark(
                "compiled code with sharded parameters, which cannot be run alone", step
            )
            return None
        log.note("compiled code was audited in an extra eager call, on copies of the weights")
        tape = self._record(jitter=None)
        examination = examine(Analysis(tape), log.acceptance)
        if any(traits_of(op.func).seeded and _draws(op.func, op.args) for op in tape.live):
            log.note("compiler-changed needs a step without random draws, such as dropout")
        elif not self._stashed:
            with log.unchecked.guard("compiler-changed", step):
                self._compare(tape, log, step)
        return examination

    def _compare(self, eager: Tape, log: RunLog, step: int) -> None:
        log.covered("compiler-changed", step)
        gaps = {}
        for name, weight in self._outer.tape.weights.items():
            twin = eager.weights.get(name)
            if twin is not None and _only_in_compiled_code(weight):
                gap = _gradient(weight) - _gradient(twin)
                if norm(gap) > thresholds.FAR_ABOVE_ROUNDING * eps(torch.float32) * norm(
                    twin.observed_grad
                ):
                    gaps[name] = gap
        if not gaps:
            return
        jittered, affected = (
            [self._record(seed) for seed in range(1, thresholds.NOISE_SAMPLES + 1)],
            AffectedWeights(),
        )
        for name, gap in gaps.items():
            compiled = _gradient(self._outer.tape.weights[name])
            found = Difference.judge(
                [gap, *(compiled - _gradient(t.weights[name]) for t in jittered)]
            )
            if (
                found.significant is not None
                and found.size > thresholds.COMPILER_MARGIN * found.noise
            ):
                affected.add(name, found.significant, gap, found.size, found.noise)
        if affected.regions:
            summary = "compiled and eager code give {weights} different gradients"
            finding = affected.finding("compiler-changed", Severity.ERROR, summary)
            finding.evidence = f"they differ by {affected.error:.1e} (noise {affected.noise:.0e})"
            log.observe(finding, step)

    def _record(self, jitter: int | None) -> Tape:
        rounding = max(
            eps(v.dtype) for op in self._outer.tape.live for v in op.outputs if v.depends_on_weights
        )
        copies = {
            id(p): (name, nn.Parameter(_jittered(p.detach(), jitter, rounding)))
            for name, p in self._inventory.parameters.items()
        }
        with _on_copies(self._inventory.models, {key: p for key, (_, p) in copies.items()}):
            loss = Loss(self._weighted_sum(copies), dict(copies.values()), [])
            loss.solitary = True
            return loss.record()

    def _weighted_sum(self, copies: dict[int, tuple[str, nn.Parameter]]) -> Callable[[], Any]:
        def stand_in(item: Any) -> Any:
            if id(item) in copies:
                return copies[id(item)][1]
            return item.clone() if isinstance(item, Tensor) else item

        def total() -> Any:
            parts = []
            for call, grad_outputs in self._calls:
                args, kwargs = private.tree_map(stand_in, call.arguments)
                with call.random.revisited(), call.autocast():
                    leaves = private.tree_leaves(call_interruptibly(call.function, *args, **kwargs))
                parts += [
                    (leaves[n] * g).real.nan_to_num(0, 0, 0).sum() for n, g in grad_outputs.items()
                ]
            return sum(parts[1:], parts[0])

        return total


@contextmanager
def _on_copies(models: list[nn.Module], copies: dict[int, nn.Parameter]) -> Iterator[None]:
    def alone(_: Any) -> Callable[..., Any]:
        return lambda wrapper, *args, **kwargs: wrapper.module(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(applied({Patch.DDP_FORWARD: alone}))
        for model in models:
            tensors: dict[str, Tensor] = {n: b.clone() for n, b in model.named_buffers()}
            tensors.update(
                (n, copies[id(p)]) for n, p in model.named_parameters() if id(p) in copies
            )
            stack.enter_context(substituted(model, tensors))
        yield


def _draws(func: Any, args: tuple[Any, ...]) -> bool:
    """Attention kernels are marked as random even when their dropout is zero."""
    traits = traits_of(func)
    if "attention" in traits.name:
        return has_dropout(args)
    return traits.builtin


def _jittered(tensor: Tensor, seed: int | None, rounding: float) -> Tensor:
    if seed is None:
        return tensor.clone()
    noise = draw(tensor, seed + tensor.numel(), away_from_zero=True)
    return (tensor * (1 + 2 * jitter_amplitude(rounding) * noise)).to(tensor.dtype)


def _gradient(weight: Value) -> Tensor:
    applied = (
        torch.zeros_like(weight.recorded) if weight.observed_grad is None else weight.observed_grad
    )
    return Precision.SINGLE.cast(applied)


def _only_in_compiled_code(weight: Value) -> bool:
    return all(op.kind is Kind.ENTER and is_compiled(op) for op in weight.consumers)
