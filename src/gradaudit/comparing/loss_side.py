"""Calls one side's loss and its backward, and leaves no trace of the call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from gradaudit.auditing.inputs import terms_of
from gradaudit.auditing.saved_state import SavedState
from gradaudit.comparing.chance import DrawLog, generator_states
from gradaudit.comparing.module_calls import ModuleTracer
from gradaudit.comparing.rerounding import Rerounding
from gradaudit.comparing.sample import Jitter, Key, Place, Quantity, Sample
from gradaudit.numerics.tensors import dense
from gradaudit.report.failures import failure_of_users_code
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.store import LoadedOnUse
from gradaudit.tape.origin import Origin, mark_audit_boundary
from gradaudit.tape.record.recording import Recording
from gradaudit.torch_api import compiler, private
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.distributed import whole_tensor
from gradaudit.torch_api.interrupts import call_interruptibly
from gradaudit.torch_api.patches import applied
from gradaudit.torch_api.training_hooks import compiled_call_patches, no_accumulation_hooks

mark_audit_boundary(__name__)


class LossSide:
    """``parameters`` have the reference's names. Both sides share one ``state``, to start alike."""

    def __init__(
        self,
        loss_fn: Callable[[], object],
        parameters: dict[str, Tensor],
        modules: list[nn.Module],
        state: SavedState,
        budget: MemoryBudget,
    ) -> None:
        self._loss_fn, self._parameters, self._modules = loss_fn, parameters, modules
        self._state, self._budget = state, budget
        self._names = {id(tensor): name for name, tensor in parameters.items()}
        self._first: Recording | None = None  # it knows what a call writes to
        self._has_compiled_code = False
        self._first_node = 0  # of the latest call's graph

    @cached_property
    def eager(self) -> Sample:
        return self._run_eagerly(None)

    @cached_property
    def plain(self) -> Sample:
        eager = self.eager
        return self._run_compiled(eager) if eager.has_compiled_code else eager

    @property
    def traced(self) -> Sample:
        return self.eager

    def run(self, jitter: Jitter | None) -> Sample:
        try:
            return self._run_eagerly(jitter)
        except Exception as error:
            why = failure_of_users_code(error)
            raise UncheckedError(f"a further call of it fails ({why})") from error

    def release(self) -> None:
        if self._first is not None:
            self._first.release()
        for sample in ("eager", "plain"):
            vars(self).pop(sample, None)

    def _run_eagerly(self, jitter: Jitter | None) -> Sample:
        tracer, draws = ModuleTracer(), DrawLog()
        mode = None if jitter is None else Rerounding(jitter, draws.note)
        with (
            ExitStack() as afterwards,
            self._state.borrowed(snapshots=False) as recording,
            private.with_gradients(),
        ):
            self._first = self._first or recording
            if recording is not self._first:
                afterwards.callback(recording.release)
            recording.writes_only = True
            with self._noting_compiled_code(), compiler.eagerly(), mode or nullcontext():
                with recording.forward(), _tracing(tracer):
                    loss = self._loss()
                recording.raise_if_failed()
                self._backward(loss)
            sample = Sample(self._results(loss), generators={None: generator_states()})
        sample.calls[None], examples = tracer.take(lambda tensor: self._names.get(id(tensor)))
        sample.examples[None], sample.draws = [examples], draws.draws
        sample.places[Key(Quantity.LOSS)] = Place(Origin(()).at_definition(self._loss_fn))
        sample.has_compiled_code = self._has_compiled_code
        if mode is not None:
            sample.rounding, sample.is_smooth = mode.rounding, mode.is_smooth
        return sample

    def _run_compiled(self, eager: Sample) -> Sample:
        """Nothing of ours may listen here. The call is taken to write where the eager one did."""
        assert self._first is not None
        with self._state.undone_like(self._first), private.with_gradients(), compiler.compiling():
            loss = self._loss()
            self._backward(loss)
            tensors = self._results(loss)
        return replace(eager, tensors=tensors)

    def _loss(self) -> Tensor:
        self._first_node = private.next_sequence()
        loss, *others = terms_of(call_interruptibly(self._loss_fn)).values()
        for term in others:
            loss = loss + term.to(loss.device)
        return loss

    def _backward(self, loss: Tensor) -> None:
        # A reentrant checkpoint hides its weights from the graph.
        own = (weight for module in self._modules for weight in module.parameters(recurse=False))
        graph = Graph.behind([loss])
        leaves = list({id(leaf): leaf for leaf in (*graph.leaves, *own)}.values())
        for leaf in leaves:
            self._state.set_gradient_aside(leaf)
        if loss.requires_grad:
            # A graph that is older than the call is the user's, and the next call needs it too.
            is_shared = min(map(private.node_sequence, graph.nodes), default=0) < self._first_node
            with no_accumulation_hooks(leaves):
                call_interruptibly(loss.backward, retain_graph=is_shared)

    def _results(self, loss: Tensor) -> LoadedOnUse[Key]:
        with private.unobserved():
            handles = {Key(Quantity.LOSS): self._budget.copy(whole_tensor(loss).reshape(()))}
            for name, weight in self._parameters.items():
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                weight.grad = None
                # A kernel may return memory that it will use again.
                copy = self._budget.copy(dense(whole_tensor(gradient)))
                handles[Key(Quantity.GRADIENT, None, name)] = copy
        return LoadedOnUse(handles)

    @contextmanager
    def _noting_compiled_code(self) -> Iterator[None]:
        def note(*_: object) -> None:
            self._has_compiled_code = True

        with applied(compiled_call_patches(note, lambda _: None)):
            yield


@contextmanager
def _tracing(tracer: ModuleTracer) -> Iterator[None]:
    tracer.hooks.put_on()
    try:
        yield
    finally:
        tracer.hooks.take_off()
