"""Runs a replay under a recording of its own, and afterwards undoes whatever it has changed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from gradaudit.auditing.generators import generators_within_reach
from gradaudit.auditing.saved_state import SavedState
from gradaudit.live.calls.replay import Replay
from gradaudit.live.listeners import TensorListener
from gradaudit.live.recording import LiveRecording
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.operators import traits_of
from gradaudit.torch_api import distributed, private
from gradaudit.torch_api.patches import applied
from gradaudit.torch_api.training_hooks import compiled_call_patches, no_accumulation_hooks


@contextmanager
def recorded_replay(
    replay: Replay, budget: MemoryBudget
) -> Iterator[tuple[LiveRecording, list[Tensor]]]:
    """Yield the recording and the roots. A backward from them leaves every ``.grad`` as it was."""
    models = replay.models_called()
    modules = [module for model in models for module in model.modules()]
    state = SavedState({}, modules, generators_within_reach(*models), budget)
    with ExitStack() as stack:
        recording = LiveRecording(replay.name_of, budget, TensorListener())
        stack.callback(replay.release)
        stack.callback(state.release)
        stack.callback(recording.release)
        recording.refuses_collectives = recording.has_graph = recording.is_replay = True
        stack.enter_context(private.with_gradients())
        stack.enter_context(state.undoing(recording, finds_modules=False))

        def leave_compiled(result: Any) -> None:
            recording.leave_compiled(result)
            recording.start()

        with applied(compiled_call_patches(recording.enter_compiled, leave_compiled)):
            recording.start()
            try:
                roots = replay.run(recording.builder)
            finally:
                recording.stop()
        recording.raise_if_failed()
        leaves = [*recording.builder.leaves.values(), *(p for m in models for p in m.parameters())]
        for leaf in leaves:  # a reentrant checkpoint or compiled code hides some from the tape
            state.set_gradient_aside(leaf)
        stack.enter_context(no_accumulation_hooks(leaves))
        yield recording, roots


class _RefusingCollectives(private.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if traits_of(func).communicates:
            raise RuntimeError("it communicates, and the other ranks are not waiting for that")
        return func(*args, **(kwargs or {}))


def refusing_collectives() -> AbstractContextManager[object]:
    """Surround a backward that only this rank runs."""
    return _RefusingCollectives() if distributed.is_initialized() else nullcontext()  # type: ignore[no-untyped-call]
