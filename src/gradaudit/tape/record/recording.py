"""Listens to a forward pass through torch's modes, then to its backward through hooks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradaudit.report import intent
from gradaudit.report.failures import raise_if_from_signal_handler
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.graph import Tape, Value
from gradaudit.tape.memory import offload
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.operators import traits_of
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.builder import NameOf, TapeBuilder
from gradaudit.tape.record.follower import Follower
from gradaudit.tape.record.forward_on_copies import PendingFunctionCall
from gradaudit.tape.record.gradients import BackwardObserver
from gradaudit.tape.record.leftovers import drop_unreachable_nodes
from gradaudit.tape.record.listeners import CallListener, OperatorListener
from gradaudit.tape.record.shared_casts import unshare_casts
from gradaudit.tape.record.side_channels import cut_side_channels
from gradaudit.tape.record.view import TapeView
from gradaudit.tape.replay.domains import has_domain, require_domain
from gradaudit.torch_api import compiler, private
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.call_settings import CallSettings
from gradaudit.torch_api.device_threads import is_working_for
from gradaudit.torch_api.distributed import finished_inner
from gradaudit.torch_api.function_hooks import Views, intercepted_functions

_TAMPER_FACTOR = 1.125  # exact in 16 bits, and visible in any dtype

T = TypeVar("T")
_GRAPH_LET_GO = "a recorded loss: its graph had to be let go, for lack of memory"


class Recording:
    """One forward and backward pass, observed without changing either.

    A failure of ours ends the recording, and is kept in ``failure``. The observed code goes on,
    unless ``must_be_undone`` is set.
    """

    def __init__(self, name_of: NameOf, budget: MemoryBudget, snapshots: bool = True) -> None:
        self.builder = TapeBuilder(name_of, budget, snapshots)
        self.failure: Exception | None = None
        self.listening = False
        self.tampered_line: tuple[str, int] | None = None  # reads on it get other numbers
        self.refuses_collectives = False
        self.must_be_undone = False  # then no operator may run unrecorded, since it may write
        self.writes_only = False  # record only what must be undone, which is much faster
        self.probing = False  # the weights or values are ours, not the user's
        self.follower: Follower | None = None
        self._modes: tuple[OperatorListener, CallListener] = (
            OperatorListener(self),
            CallListener(self),
        )
        self._thread = threading.get_ident()
        self.view: TapeView | None = None  # of the tape, for the backward that ends it
        self._gradients: BackwardObserver | None = None

    @property
    def tape(self) -> Tape:
        return self.builder.tape

    def safely(self, action: Callable[..., T], *args: Any) -> T | None:
        if self.failure is not None:
            return None
        try:
            return action(*args)
        except Exception as error:
            self._fail(error)
            raise_if_from_signal_handler(error)
            return None
        except BaseException as error:  # the caller may catch it and go on, with half an entry
            self.failure = RecordingError(f"it was interrupted by {type(error).__name__}")
            raise

    def make_way(self, is_last_resort: bool) -> None:
        """Free what we hold, for an operator of the user's that has run out of memory.

        The budget holds more than this tape, so this is done even if the recording has failed.
        """
        try:
            with private.unobserved():
                self.builder.aliasing.copy_abandoned()
                self.tape.store.budget.spill_all()
                if is_last_resort and not drop_unreachable_nodes(self.builder):
                    raise UncheckedError(_GRAPH_LET_GO)
        except Exception as error:
            raise_if_from_signal_handler(error)
            self._fail(self.failure or error)

    def _fail(self, error: Exception) -> None:
        self.failure = error

    def safely_unobserved(self, action: Callable[..., T], *args: Any) -> T | None:
        """Like ``safely``, from a place where the modes are still listening."""
        with private.unobserved():
            return self.safely(action, *args)

    def raise_if_failed(self) -> None:
        if isinstance(self.failure, UncheckedError):
            raise self.failure
        if self.failure is not None:
            raise RecordingError(repr(self.failure)) from self.failure

    def admits(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether to record an operator that is about to run."""
        traits = traits_of(func)
        if self.refuses_collectives and traits.communicates:
            raise RuntimeError("it communicates, and the other ranks are not waiting for that")
        if self.probing and has_domain(traits.name):
            require_domain(traits, args)
        if self.follower is not None and self.listening:
            self.safely(self.follower.compare, func, args, kwargs)
        if self.writes_only:
            return self.listening and (traits.leaves_traces or traits.uninitialised)
        return self.listening

    @contextmanager
    def forward(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(offload.paused())
            stack.enter_context(self._stance())
            stack.enter_context(intercepted_functions(self))
            stack.enter_context(self._listening_to_intent())
            operators, calls = self._modes
            # A follower compares operators alone, and the first recording has seen the calls.
            stack.enter_context(
                private.beneath_other_modes(operators, None if self.follower else calls)
            )
            self.listening = True
            try:
                yield
            finally:
                self.listening = False

    def end_at(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> None:
        """Name the tensors that backward will start from."""
        self.safely_unobserved(self._end_at, roots, seeds)

    @contextmanager
    def backward(self, hook_weights: Callable[[Tensor], bool] = lambda _: True) -> Iterator[None]:
        """Keep the gradient that the enclosed backward delivers to each value."""
        with ExitStack() as stack:
            if self.view is not None:
                doubts, is_on_ranks = self.builder.aliasing.doubts, self.builder.is_on_ranks
                self._gradients = BackwardObserver(self.view, self.safely, doubts, is_on_ranks)
                self.safely(self._gradients.attach, stack, hook_weights)
            stack.enter_context(self._listening_to_intent())
            stack.enter_context(self._stance())  # a checkpoint recomputes the way it first ran
            yield

    def release(self) -> None:
        """Free the snapshots now. The tape is full of cycles, so it would linger."""
        self.follower = self.view = self._gradients = None
        self.tape.unlink()
        self.builder.aliasing.release()
        self.tape.store.release()
        self.builder.release()

    def function_begins(
        self, cls: Any, args: tuple[Any, ...], grad_enabled: bool
    ) -> PendingFunctionCall | None:
        if not self.listening or self.writes_only or not is_working_for(self._thread):
            return None
        pending = self.safely_unobserved(self.builder.function_calls.open, cls, args, grad_enabled)
        if pending is not None:
            pending.settings = CallSettings.now()
        return pending

    def views_from_now(self) -> Views:
        self.builder.views = []
        return self.builder.views

    def function_ends(self, token: PendingFunctionCall, result: Any, returned: bool) -> None:
        self.builder.views = None
        if returned:
            self.safely_unobserved(self.builder.function_calls.close, token, result)
        self.builder.function_calls.end(token)

    def _stance(self) -> AbstractContextManager[object]:
        # Compiled code that meets a dispatch mode would stay uncompiled for good.
        return compiler.eagerly()

    def as_read(self, tensor: Tensor) -> Tensor:
        if self.tampered_line is None or not tensor.is_floating_point():
            return tensor
        if Origin.here().line() != self.tampered_line:
            return tensor
        return tensor.detach() * _TAMPER_FACTOR

    def _end_at(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> None:
        builder = self.builder
        builder.tie_to_nodes()
        for tensor in builder.exposed:
            if tensor.untyped_storage().nbytes():
                builder.read(tensor, differentiable=False)
        starts, total = {}, 0.0
        for root, seed in zip(roots, seeds, strict=True):
            own = finished_inner(root).detach()
            start = torch.ones_like(own) if seed is None else finished_inner(seed).detach().clone()
            starts[builder.read(root)] = start
            total += float(own.real.sum())
        # A parameter that only a raw pointer read has not been met yet.
        for leaf in Graph.behind(roots).leaves:
            builder.meet_leaf(leaf)
        if self.tape.store.budget.has_a_full_card:
            # Free what only the tape keeps alive, since a backward that fails cannot be repeated.
            drop_unreachable_nodes(builder)
            builder.aliasing.copy_abandoned()
        view = self._view_for(starts)
        view.tape.total = total
        view.shared_casts.update(unshare_casts(view.tape))
        cut_side_channels(view.tape)
        view.tape.link()
        view.tape.unrecorded |= self._unrecorded_weights(view)
        self.view = view

    def _view_for(self, seeds: dict[Value, Tensor]) -> TapeView:
        """Return the view that backward will fill. One loss has one backward, so it is no copy."""
        self.tape.seeds = seeds
        return self.builder.view()

    def _unrecorded_weights(self, view: TapeView) -> set[str]:
        """Name the weights that backward reaches through a graph that is older than the tape."""
        differentiated = view.tape.differentiated() if view.older_nodes else set()
        used = [node for value, node in view.older_nodes.items() if value in differentiated]
        return set(filter(None, map(self.builder.name_of, Graph.from_nodes(used).leaves)))

    @contextmanager
    def _listening_to_intent(self) -> Iterator[None]:
        def mark_running_backward(mark: intent.Mark) -> None:
            call = self._gradients.running_backward if self._gradients else None
            if call is not None and not call.recomputes:
                call.origin = replace(call.origin, mark=mark)

        intent.listeners.append(mark_running_backward)
        try:
            yield
        finally:
            intent.stop_listening(mark_running_backward)


class RecordingError(Exception):
    """The loss ran, but gradaudit could not follow it."""
