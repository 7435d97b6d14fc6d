"""Audits compiled code by running it once more, eagerly and on copies of the weights."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.examination import Examination, examine
from gradaudit.auditing.loss import Loss
from gradaudit.numerics import regions, thresholds
from gradaudit.numerics.affected_weights import whole_tensors
from gradaudit.numerics.noise import Difference, eps, jitter_amplitude
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.reductions import norm
from gradaudit.report.finding import Finding, Severity
from gradaudit.tape.graph import Kind, Tape, Value, is_compiled
from gradaudit.tape.operators import has_dropout, traits_of
from gradaudit.tape.record.builder import Edge
from gradaudit.torch_api import private
from gradaudit.torch_api.interrupts import call_interruptibly
from gradaudit.torch_api.patches import Patch, applied
from gradaudit.torch_api.training_hooks import substituted
from gradaudit.watching.audits.compiled_call import CompiledCall
from gradaudit.watching.audits.live_recording import LiveRecording
from gradaudit.watching.events import Backward
from gradaudit.watching.fault import Fault
from gradaudit.watching.inventory import Inventory
from gradaudit.watching.run_log import RunLog
from gradaudit.watching.tracked import Tracked


@dataclass
class _Input:
    """An argument that depends on weights. In the eager call it stands in for them."""

    call: CompiledCall
    edge: Edge
    weights: list[Tracked]


class EagerRerun:
    """The step's compiled calls, weighted by the gradients that they really received."""

    def __init__(self, recording: LiveRecording, outer: Analysis, inventory: Inventory) -> None:
        self._outer, self._inventory = outer, inventory
        self._parameters = inventory.by_name
        self._calls: dict[CompiledCall, dict[int, Tensor]] = {}
        self._inputs: dict[str, _Input] = {}
        self._losses: list[Loss] = []
        # What compiled code stashed elsewhere cannot be found again in the eager call.
        compiled_outputs = recording.builder.function_calls.compiled_outputs
        self._stashed = compiled_outputs & outer.rederivation.gradients.keys()
        for call in recording.compiled_calls:
            if grad_outputs := self._received_by(call, recording):
                self._calls[call] = grad_outputs
                self._add_inputs(call)

    def examine(self, log: RunLog, backward: Backward) -> Examination | None:
        step = backward.step
        if self._stashed:
            log.unchecked.mark("a tensor that compiled code hands out without returning it", step)
        if not self._calls:
            return None
        if any(hasattr(p.tensor, "to_local") for p in self._parameters.values()):
            log.unchecked.mark(
                "compiled code with sharded parameters, which cannot be run alone", step
            )
            return None
        log.note("compiled code was audited in an extra eager call, on copies of the weights")
        tape = self._record(jitter=None)
        analysis = Analysis(tape, kernels=self._outer.kernels, looks_ahead=True)
        examination = examine(analysis, log.acceptance)
        for finding in examination.findings:
            self._name_weights_for_inputs(finding)
        if any(op.traits.seeded and _draws(op.func, op.args) for op in tape.live):
            log.note("compiler-changed needs a step without random draws, such as dropout")
        elif not self._stashed:
            with log.unchecked.guard("compiler-changed", step):
                log.covered("compiler-changed", step)
                if (fault := self._compare(tape)) is not None:
                    backward.findings.append(log.observe(fault, step))
        return examination

    def close(self) -> None:
        while self._losses:
            self._losses.pop().release()

    def _received_by(self, call: CompiledCall, recording: LiveRecording) -> dict[int, Tensor]:
        """From eager code, which the tape shows, and from later compiled calls."""
        received = {}
        positions = {edge: position for position, edge in call.outputs.items()}
        for edge, position in positions.items():
            parts = [later.sent[edge] for later in recording.compiled_calls if edge in later.sent]
            value = recording.builder.edges.get(edge)
            if value is not None and value in self._stashed:
                self._stashed.remove(value)
                parts.append(self._outer.rederivation.gradients[value])
            if parts and private.node_sequence(edge[0]) in call.sequences:
                received[position] = sum(parts[1:], parts[0])
        return received

    def _add_inputs(self, call: CompiledCall) -> None:
        for edge in call.inputs:
            names = map(self._inventory.name_of, private.leaves_behind([edge[0]]))
            weights = [self._parameters[name] for name in names if name in self._parameters]
            if weights:
                self._inputs[f"<input {len(self._inputs)}>"] = _Input(call, edge, weights)

    def _name_weights_for_inputs(self, finding: Finding) -> None:
        inputs = [name for name in finding.parameters if name in self._inputs]
        if not inputs:
            return
        for name in inputs:
            del finding.regions[name]
            finding.heat.pop(name, None)
            behind = {parameter.name: parameter.tensor for parameter in self._inputs[name].weights}
            finding.regions |= whole_tensors(behind).regions
        finding.parameters = list(finding.regions)
        weights = sum(map(regions.count, finding.regions.values()))
        finding.message = re.sub(r"[\d,]+ weights?", f"{weights:,} weights", finding.message)

    def _compiled_gradients(self, eager: Tape) -> dict[str, Tensor]:
        found = {
            name: _gradient(weight)
            for name, weight in self._outer.tape.weights.items()
            if name in eager.weights and _only_in_compiled_code(weight)
        }
        for name, given in self._inputs.items():
            if name in eager.weights:
                sent = given.call.sent.get(given.edge)
                zeros = torch.zeros_like(eager.weights[name].recorded)
                found[name] = Precision.SINGLE.cast(zeros if sent is None else sent)
        return found

    def _compare(self, eager: Tape) -> Fault | None:
        disputed = {}
        for name, compiled in self._compiled_gradients(eager).items():
            expected = _gradient(eager.weights[name])
            allowed = thresholds.FAR_ABOVE_ROUNDING * eps(torch.float32) * norm(expected)
            if norm(compiled - expected) > allowed:
                disputed[name] = compiled
        if not disputed:
            return None
        tapes = [eager, *(self._record(seed + 1) for seed in range(thresholds.NOISE_SAMPLES))]
        summary = "compiled and eager code give {weights} different gradients"
        fault = Fault("compiler-changed", Severity.ERROR, summary, {})
        fault.origin, fault.label = next(iter(self._calls)).origin, "this calls the compiled code"
        size = noise = 0.0
        for name, compiled in disputed.items():
            gaps = [compiled - _gradient(tape.weights[name]) for tape in tapes]
            found = Difference.judge(gaps)
            if found.significant is None or found.size <= thresholds.COMPILER_MARGIN * found.noise:
                continue
            size, noise = math.hypot(size, found.size), math.hypot(noise, found.noise)
            if name in self._inputs:
                fault.parameters.update(dict.fromkeys(self._inputs[name].weights))
                fault.origin = self._inputs[name].call.origin
            else:
                fault.parameters[self._parameters[name]] = found.significant
                fault.magnitudes[self._parameters[name]] = gaps[0]
        fault.evidence = f"they differ by {size:.1e} (noise {noise:.0e})"
        return fault if fault.parameters else None

    def _record(self, jitter: int | None) -> Tape:
        rounding = max(
            eps(v.dtype) for op in self._outer.tape.live for v in op.outputs if v.depends_on_weights
        )
        originals = {name: parameter.tensor for name, parameter in self._parameters.items()}
        originals |= {name: given.call.inputs[given.edge] for name, given in self._inputs.items()}
        budget = self._outer.tape.store.budget
        # These copies and their gradients cannot be spilled, since the user's code works on them.
        budget.require_room_to_work(2 * sum(t.nbytes for t in originals.values() if t.is_cpu))
        copies = {
            name: nn.Parameter(_jittered(tensor.detach(), jitter, rounding))
            for name, tensor in originals.items()
        }
        stand_ins = {id(tensor): copies[name] for name, tensor in originals.items()}
        with _on_copies(self._inventory.models, stand_ins):
            loss = Loss(partial(self._weighted_sum, stand_ins), dict(copies), [], budget)
            loss.solitary = True
            self._losses.append(loss)
            return loss.record()

    def _weighted_sum(self, stand_ins: dict[int, nn.Parameter]) -> Tensor:
        def stand_in(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            copy = stand_ins.get(id(item), item)
            return copy if isinstance(item, nn.Parameter) and copy is not item else copy.clone()

        parts = []
        for call, grad_outputs in self._calls.items():
            args, kwargs = private.tree_map(stand_in, call.arguments)
            with call.random.revisited(), call.autocast():
                leaves = private.tree_leaves(call_interruptibly(call.function, *args, **kwargs))
            parts += [
                (leaves[n] * g).real.nan_to_num(0, 0, 0).sum() for n, g in grad_outputs.items()
            ]
        total: Tensor = sum(parts[1:], parts[0])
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
