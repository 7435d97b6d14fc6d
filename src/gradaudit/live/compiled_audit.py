"""Audits each compiled call of a backward by making it again, on copies of the weights.

A call is weighted by the gradients that its outputs really received. That makes it a loss, whose
eager form is audited like any other, and then compared with what the real call gave.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Size, Tensor, nn

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.compiled.comparison import LABEL, RULE, Comparison, Mismatch
from gradaudit.auditing.compiled.program import Program, Result, coarsest_rounding
from gradaudit.auditing.compiled.rounding import MARGIN, minus
from gradaudit.auditing.examination import Examination, examine
from gradaudit.auditing.loss import Loss, Output
from gradaudit.auditing.operator_trial import writable_copy
from gradaudit.live.compiled_call import CompiledCall, same_kind_of_copy
from gradaudit.live.fault import Fault
from gradaudit.live.inventory import Inventory
from gradaudit.live.tracked import Tracked, shapes_of
from gradaudit.numerics.noise import jitter_amplitude
from gradaudit.numerics.reductions import norm
from gradaudit.numerics.tensors import is_plain
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.finding import Finding, Severity
from gradaudit.tape.graph import Tape
from gradaudit.tape.memory import offload
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.record.view import TapeView
from gradaudit.torch_api import compiler, private
from gradaudit.torch_api.autograd_graph import Edge, Graph
from gradaudit.torch_api.distributed import is_dtensor
from gradaudit.torch_api.interrupts import call_interruptibly
from gradaudit.torch_api.training_hooks import substituted

_NOTE = "compiled code was audited in extra calls, on copies of the weights"


class CompiledAudit(NamedTuple):
    """The audit of one call's eager form, and what the compiler has changed."""

    examination: Examination  # valid until the next is asked for
    mismatch: Fault | None
    notes: list[str]
    was_compared: bool


def audit_compiled_calls(
    calls: list[CompiledCall],
    view: TapeView,
    outer: Analysis,
    inventory: Inventory,
    acceptance: Acceptance,
) -> Generator[CompiledAudit, None, None]:
    """Audit each call that got gradient. What cannot be audited is marked in ``outer``."""
    with offload.paused():  # the tensors that are loaded here go into the user's code
        received, has_stashed = _received_gradients(calls, view, outer)
        if has_stashed:
            outer.unchecked.mark("a tensor that compiled code hands out without returning it")
        if received and any(is_dtensor(p.tensor) for p in inventory.by_name.values()):
            outer.unchecked.mark("compiled code with sharded parameters, which cannot be run alone")
            return
        for call, grad_outputs in received.items():
            rerun = _Rerun(call, grad_outputs, outer.tape, inventory)
            with rerun.recorded() as (loss, tape):
                analysis = Analysis(tape, kernels=outer.kernels, looks_ahead=True)
                analysis.stand_ins = rerun.stand_ins
                examination = examine(analysis, acceptance)
                audit = CompiledAudit(examination, None, [_NOTE], was_compared=False)
                if not has_stashed:  # else the real gradients hold more than the outputs explain
                    with outer.unchecked.guard(RULE):
                        program = Program(loss, tape, f"the compiled code{call.origin.at_line()}")
                        comparison = Comparison(
                            program, map(rerun.with_inputs, examination.findings)
                        )
                        found = comparison.of_the_users_call(rerun.real_result())
                        mismatch = None if found is None else rerun.fault(found)
                        notes = [_NOTE, *comparison.notes]
                        audit = CompiledAudit(examination, mismatch, notes, was_compared=True)
                yield audit


def _received_gradients(
    calls: list[CompiledCall], view: TapeView, outer: Analysis
) -> tuple[dict[CompiledCall, dict[int, Tensor]], bool]:
    """Return what each call's outputs got, from eager code and from later compiled calls.

    Also return whether gradient went into a tensor that a call left elsewhere, and did not return.
    """
    if not calls and not view.compiled_outputs:
        return {}, False
    from_tape = outer.rederivation.gradients
    stashed = view.compiled_outputs & from_tape.keys()
    rounding = 2 * jitter_amplitude(coarsest_rounding(outer.tape))
    received: dict[CompiledCall, dict[int, Tensor]] = {}
    for call in calls:
        for edge, position in {edge: n for n, edge in call.outputs.items()}.items():
            if private.node_sequence(edge[0]) not in call.sequences:
                continue
            sent = (later.sent_to(edge) for later in calls)
            parts = [part for part in sent if part is not None]
            value = view.edges.get(edge)
            if value is not None and value in stashed:
                stashed.remove(value)
                parts.append(from_tape[value])
            if parts:
                total = _as_it_arrived(
                    sum(parts[1:], parts[0]), call.arrived.get(position), rounding
                )
                received.setdefault(call, {})[position] = total
    return received, bool(stashed)


def _as_it_arrived(derived: Tensor, arrived: StoredTensor | None, rounding: float) -> Tensor:
    """Return the real gradient if it is the derived one but for rounding, and else the derived.

    A sum may amplify that rounding. Where they differ, a hook has changed the gradient, or the call
    has used that output itself.
    """
    if arrived is None:
        return derived
    real = arrived.load()
    return real if norm(minus(real, derived)) <= MARGIN * rounding * norm(derived) else derived


@dataclass
class _Input:
    """An argument that depends on weights. In the rerun it stands in for them."""

    edge: Edge
    weights: list[Tracked]


class _UncopiedWeightsError(Exception):
    """The rerun has read weights of the user's. It ends before a backward can reach them."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


class _Rerun:
    """One compiled call as a loss of its own."""

    def __init__(
        self, call: CompiledCall, grad_outputs: dict[int, Tensor], outer: Tape, inventory: Inventory
    ) -> None:
        self._call, self._grad_outputs, self._outer = call, grad_outputs, outer
        self._models, self._parameters = inventory.models, inventory.by_name
        self._names = {id(p.tensor): name for name, p in self._parameters.items()}
        self._inputs: dict[str, _Input] = {}
        for edge in call.inputs:
            names = (self._names.get(id(leaf)) for leaf in Graph([edge]).leaves)
            if weights := [self._parameters[name] for name in names if name is not None]:
                self._inputs[f"<input {len(self._inputs)}>"] = _Input(edge, weights)
        self._stand_ins: dict[int, Tensor] = {}
        self._loss: Loss | None = None

    @contextmanager
    def recorded(self) -> Iterator[tuple[Loss, Tape]]:
        """Copy the weights that the call's graph reaches, and those that it turns out to read.

        One that is still read itself, since the code holds it outside any module, is borrowed.
        """
        copied = {self._names[key] for key in self._call.leaves if key in self._names}
        borrowed: set[str] = set()
        while True:
            with self._as_a_loss(copied, borrowed) as loss:
                try:
                    tape = loss.record()
                except _UncopiedWeightsError as error:
                    borrowed |= error.names & copied
                    copied ^= error.names
                    continue
                yield loss, tape
                return

    def real_result(self) -> Result:
        """Return what the user's own call gave, whose backward may cover only some weights."""
        assert self._loss is not None
        gradients = {}
        for name, leaf in self._loss.parameters.items():
            given = self._inputs.get(name)
            weights = given.weights if given else [self._parameters[name]]
            if any(weight.name in self._outer.weights for weight in weights):
                sent = self._call.sent_to(given.edge if given else weights[0].tensor)
                gradients[name] = leaf.new_zeros(leaf.shape) if sent is None else sent
        values = {_output_name(n): value.load() for n, value in self._call.values.items()}
        return Result(values, gradients)

    def fault(self, mismatch: Mismatch) -> Fault:
        fault = Fault(RULE, Severity.ERROR, mismatch.summary, {}, self._call.origin, LABEL)
        fault.evidence = mismatch.evidence
        for name, mask in mismatch.wrong.items():
            if name in self._inputs:
                fault.parameters.update(dict.fromkeys(self._inputs[name].weights))
            else:
                fault.parameters[self._parameters[name]] = mask
                if name in mismatch.errors:
                    fault.magnitudes[self._parameters[name]] = mismatch.errors[name]
        return fault

    @property
    def stand_ins(self) -> dict[str, dict[str, Size]]:
        return {name: shapes_of(given.weights) for name, given in self._inputs.items()}

    def with_inputs(self, finding: Finding) -> Finding:
        """Return a finding that also names the inputs behind which all weights are affected."""
        inputs = [n for n, own in self.stand_ins.items() if own.keys() <= set(finding.parameters)]
        return replace(finding, parameters=[*finding.parameters, *inputs])

    @contextmanager
    def _as_a_loss(self, copied: set[str], borrowed: set[str]) -> Iterator[Loss]:
        chosen = copied | borrowed
        originals = {n: p.tensor for n, p in self._parameters.items() if n in chosen}
        originals |= {name: self._call.inputs[given.edge] for name, given in self._inputs.items()}
        budget = self._outer.store.budget
        # These copies and their gradients cannot be spilled, since the user's code works on them.
        budget.require_room_to_work(2 * sum(t.nbytes for t in originals.values() if t.is_cpu))
        leaves = {n: same_kind_of_copy(t) if n in copied else t for n, t in originals.items()}
        self._stand_ins = {id(originals[name]): leaf for name, leaf in leaves.items()}
        with ExitStack() as stack:
            stack.enter_context(self._call.random_state.revisited())
            stack.enter_context(compiler.without_ddp())
            for model in self._models:
                stack.enter_context(substituted(model, self._tensors_for(model)))
            self._loss = Loss(self._weighted_sum, leaves, [], budget, self._outputs)
            self._loss.solitary = True
            stack.callback(self._loss.release)
            yield self._loss

    def _tensors_for(self, model: nn.Module) -> dict[str, Tensor]:
        tensors = {name: same_kind_of_copy(buffer) for name, buffer in model.named_buffers()}
        pairs = ((name, self._stand_ins.get(id(p))) for name, p in model.named_parameters())
        return tensors | {name: copy for name, copy in pairs if copy is not None}

    def _weighted_sum(self) -> Tensor:
        outputs = self._outputs().values()
        assert self._loss is not None and self._loss.recording is not None
        read = self._loss.recording.builder.leaves.keys() - map(id, self._stand_ins.values())
        if uncopied := {self._names[key] for key in read if key in self._names}:
            raise _UncopiedWeightsError(uncopied)
        products = (out.tensor * out.gradient.conj() for out in outputs if out.gradient is not None)
        parts = [product.real.nan_to_num(0, 0, 0).sum() for product in products]
        total: Tensor = sum(parts[1:], parts[0])
        return total

    def _outputs(self) -> dict[str, Output]:
        given: dict[int, Tensor] = {}

        def argument(item: Any) -> Any:
            """Return a weight as it is, and a copy of any other tensor, as it may be written."""
            if not isinstance(item, Tensor):
                return item
            tensor = self._stand_ins.get(id(item), item)
            if id(item) in self._names or isinstance(item, nn.Parameter):
                return tensor
            if id(item) not in given:
                given[id(item)] = writable_copy(tensor)
                private.copy_compiler_marks(item, given[id(item)])
            return given[id(item)]

        args, kwargs = private.tree_map(argument, self._call.arguments)
        with self._call.settings.entered():
            result = call_interruptibly(self._call.function, *args, **kwargs)
        return {
            _output_name(n): Output(leaf, self._grad_outputs.get(n))
            for n, leaf in enumerate(private.tree_leaves(result))
            if isinstance(leaf, Tensor) and (is_plain(leaf) or n in self._grad_outputs)
        }


def _output_name(position: int) -> str:
    return f"output {position}"
