"""Calls the user's loss under a recording, and leaves no trace of the call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradaudit.auditing.first_non_finite import first_non_finite
from gradaudit.auditing.generators import generators_within_reach
from gradaudit.auditing.inputs import terms_of
from gradaudit.auditing.saved_state import SavedState
from gradaudit.numerics.tensors import dense, overwrite
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import raise_if_out_of_memory
from gradaudit.tape.flags import AnyFlag
from gradaudit.tape.graph import FunctionCall, Kind, Tape, Value
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.origin import Origin, OriginsInTurn, mark_audit_boundary
from gradaudit.tape.record.follower import Follower, without_saved_tensors
from gradaudit.tape.record.moved_products import MovedProducts
from gradaudit.tape.record.recording import Recording, RecordingError
from gradaudit.torch_api import distributed, private
from gradaudit.torch_api.call_settings import CallSettings
from gradaudit.torch_api.interrupts import call_interruptibly
from gradaudit.torch_api.patches import applied
from gradaudit.torch_api.training_hooks import compiled_call_patches, no_accumulation_hooks

mark_audit_boundary(__name__)

Direction = Mapping[str, Callable[[], Tensor]]
"""For each parameter to move, a way to make its signs. All at once would be as large as a model."""


class Output(NamedTuple):
    """A tensor that a loss is a weighted sum of, and its weights, if it counts in the sum."""

    tensor: Tensor
    gradient: Tensor | None


class Loss:
    """A loss function and its parameters.

    If the loss is a weighted sum that we made, ``outputs`` makes the same call without the sum.
    """

    def __init__(
        self,
        function: Callable[[], object],
        parameters: dict[str, Tensor],
        modules: list[nn.Module],
        budget: MemoryBudget | None = None,
        outputs: Callable[[], dict[str, Output]] | None = None,
    ) -> None:
        self.outputs = outputs or partial(_terms_as_outputs, function)
        self.parameters = parameters
        self.without_gradient: list[str] = []
        self.recording: Recording | None = None
        self.compiled_in_backward: list[Origin] = []  # the lines at which it called such code
        self.solitary = False  # whether this rank calls it alone
        self._function = function
        self._modules, self._budget = modules, budget
        self._last_rerun: Recording | None = None
        self._settings = CallSettings.now()

    @cached_property
    def _state(self) -> SavedState:
        generators = generators_within_reach(self._function, *self._modules)
        return SavedState(self.parameters, self._modules, generators, self._budget)

    def record(self) -> Tape:
        """The tape of the forward pass, with the gradients that the user's backward delivered."""
        doubts = AnyFlag()
        tape = self._record(doubts)
        if self.recording is not None and doubts.read():  # memory was written outside torch
            self.recording.release()
            tape = self._record(None)
        return tape

    def _record(self, doubts: AnyFlag | None) -> Tape:
        with self._state.borrowed() as recording, self._user_context():
            self.recording, recording.refuses_collectives = recording, self.solitary
            recording.builder.aliasing.doubts = doubts
            try:
                loss, terms = self._forward(recording)
                _require_finite(terms, recording)
                self._backward(recording, loss)
            except Exception as error:
                recording.raise_if_failed()  # the user's code may have wrapped that
                raise_if_out_of_memory(error)
                if not private.came_from_a_subgraph(error):
                    raise
                raise RecordingError(f"a subgraph fails in eager mode: {error!r}") from error
        return _tape_of(recording)

    def release(self) -> None:
        if self.recording is not None:
            self.recording.release()
        self._replace_last_rerun(None)
        if (state := vars(self).pop("_state", None)) is not None:
            state.release()

    def rerun(
        self,
        direction: Direction,
        step: float,
        snapshots: bool,
        tampered_line: tuple[str, int] | None = None,
    ) -> Tape:
        """The tape of a forward pass with weights moved by a share of their typical size.

        It is valid until the next such pass.
        """
        with self._state.borrowed(snapshots) as recording, self._user_context():
            self._replace_last_rerun(recording)
            recording.builder.originals, recording.tampered_line = {}, tampered_line
            recording.probing = True
            self._move(direction, step)
            self._forward(recording)
        recording.builder.edges.clear()  # and with them the graph's saved tensors
        return _tape_of(recording)

    def repeats_itself(self, direction: Direction, step: float, products: MovedProducts) -> bool:
        """Whether such a pass would show the same operations and constants. False if in doubt."""
        assert self.recording is not None
        first = self.recording.builder
        if first.tape.raw_writes or first.exposed:  # what comes back is bound to differ
            return False
        follower = Follower(first.calls, first.tape.live, products)
        with self._state.borrowed(snapshots=False) as recording, self._user_context():
            recording.follower, recording.builder.originals = follower, {}
            recording.writes_only = recording.probing = True
            recording.builder.aliasing.inherit_originals(first.aliasing)
            for leaf in first.leaves.values():
                self._state.set_gradient_aside(leaf)
            self._move(direction, step)
            with nullcontext() if first.has_inner_backward else without_saved_tensors():
                self._call(recording)
        recording.release()
        return recording.failure is None and follower.found_the_same()

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Undo the calls in the block without recording them, as compiled code needs."""
        assert self.recording is not None
        first = self.recording.builder
        with (
            self._state.undone_like(self.recording),
            self._user_context(),
            no_accumulation_hooks(first.leaves.values()),
        ):
            for leaf in first.leaves.values():
                self._state.set_gradient_aside(leaf)
            yield

    def backward_from(self, roots: list[Tensor], seeds: list[Tensor]) -> None:
        """Within ``unrecorded``. A graph that is older than the audit is kept for the user."""
        assert self.recording is not None
        retained = bool(self.recording.builder.older_nodes)
        call_interruptibly(torch.autograd.backward, roots, seeds, retain_graph=retained)

    def rerun_function(
        self, tape: Tape, call: FunctionCall
    ) -> Callable[[list[Tensor]], list[Tensor]]:
        """A way to run one Function's forward on other inputs."""

        def directly(inputs: list[Tensor]) -> list[Tensor]:
            assert call.rerun_forward is not None
            with call.rerun_forward.originals_moved(inputs), self._state.undone():
                return call.rerun_forward(inputs)

        def through_the_loss(inputs: list[Tensor]) -> list[Tensor]:
            # A C++ Function cannot be called from here, so swap its inputs in a whole pass.
            sources = [_made_by_an_operator(value) for value in call.inputs]
            if any(t.dtype != v.dtype for t, v in zip(inputs, sources, strict=True)):
                raise TypeError("only the recorded dtype fits in the recorded memory")
            given = dict(zip(sources, inputs, strict=True))
            assert self.recording is not None
            made = [value for op in self.recording.builder.calls for value in op.outputs]
            swaps = {made.index(v): tensor for v, tensor in given.items() if v.name is None}
            with self._state.borrowed() as recording, self._user_context():
                self._replace_last_rerun(recording)
                serial = count()
                recording.builder.originals, recording.probing = {}, True
                recording.builder.on_value = lambda t: _swap(t, swaps.get(next(serial)))
                for value, tensor in given.items():
                    if value.name is not None:
                        overwrite(self.parameters[value.name], tensor)
                self._forward(recording)
            twin = _tape_of(recording).function_calls[tape.function_calls.index(call)]
            return [value.recorded for value in twin.outputs]

        return through_the_loss if call.rerun_forward is None else directly

    def _replace_last_rerun(self, recording: Recording | None) -> None:
        if self._last_rerun is not None:
            self._last_rerun.release()
        self._last_rerun = recording

    def _move(self, direction: Direction, step: float) -> None:
        for name, signs in direction.items():
            self._state.move(self.parameters[name], signs(), step)

    def _call(self, recording: Recording) -> tuple[Tensor, dict[str, Tensor]]:
        origins = OriginsInTurn()  # not for a watch, where it would delay the freeing of tensors
        recording.builder.origin_here = origins.here
        with recording.forward(), ExitStack() as stack:
            stack.callback(origins.forget)
            terms = terms_of(call_interruptibly(self._function))
            loss, *others = terms.values()
            for term in others:
                loss = loss + term.to(loss.device)
        return loss, terms

    def _forward(self, recording: Recording) -> tuple[Tensor, dict[str, Tensor]]:
        loss, terms = self._call(recording)
        if list(terms) != ["loss"]:
            for name, term in terms.items():
                value = recording.safely_unobserved(recording.builder.read, term)
                recording.tape.term_names.update({value: name} if value else {})
        recording.end_at([loss], [None])
        return loss, terms

    def _backward(self, recording: Recording, loss: Tensor) -> None:
        builder = recording.builder
        on_ranks = distributed.is_initialized()
        if recording.failure is not None:
            return
        with (
            recording.backward(hook_weights=lambda _: on_ranks),
            no_accumulation_hooks(builder.leaves.values()),
            self._noting_compiled_calls() if recording.tape.function_calls else nullcontext(),
        ):
            if loss.requires_grad:
                call_interruptibly(loss.backward, retain_graph=bool(builder.older_nodes))
        if not on_ranks:  # else .grad holds the mean of all ranks
            for tensor, value in builder.parameters.values():
                if tensor.grad is not None:
                    value.stored_grad = recording.tape.store.keep(dense(tensor.grad.detach()))
        self.without_gradient = [name for name, p in self.parameters.items() if p.grad is None]

    def _noting_compiled_calls(self) -> AbstractContextManager[None]:
        """The backward of a custom Function may call compiled code, which is on no tape."""

        def note_call(*_: object) -> None:
            self.compiled_in_backward.append(Origin.here())

        return applied(compiled_call_patches(note_call, lambda _: None))

    @contextmanager
    def _user_context(self) -> Iterator[None]:
        """The caller's settings, with gradients on even if the audit began under ``no_grad``."""
        with private.with_gradients(), self._settings.entered():
            yield


def _require_finite(terms: Mapping[str, Tensor], recording: Recording) -> None:
    for name, term in terms.items():
        if term.isfinite():
            continue
        message = f"{_title(name)} is not finite ({term.item()}), so it has no derivative"
        with private.unobserved():
            source = first_non_finite(recording.builder.read(term), recording.tape)
        if source is not None:
            origin, label = source
            message += "".join(
                f"\n  --> {place}: {label}\n   |   {place.source.strip()}"
                for place in origin.locations()[:1]
            )
        raise UsageError(message)


def _terms_as_outputs(function: Callable[[], object]) -> dict[str, Output]:
    terms = terms_of(call_interruptibly(function))
    return {_title(name): Output(term, torch.ones_like(term)) for name, term in terms.items()}


def _title(term: str) -> str:
    return "the loss" if term == "loss" else f"the term {term!r}"


def _tape_of(recording: Recording) -> Tape:
    recording.raise_if_failed()
    return recording.tape


def _made_by_an_operator(value: Value) -> Value:
    while value.op is not None and value.op.kind in (Kind.ENTER, Kind.EXIT, Kind.REATTACH):
        value = value.op.inputs[0]
    return value


def _swap(tensor: Tensor, contents: Tensor | None) -> None:
    if contents is not None:
        overwrite(tensor, contents)
