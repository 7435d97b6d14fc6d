"""The recording on one of several ranks, which also sees beneath DTensor, and communication."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from torch import Tensor

from gradaudit.distributed.builder import RankBuilder
from gradaudit.live.compiled_call import CompiledCall
from gradaudit.live.listeners import LiveCallListener, LiveOperatorListener, TensorListener
from gradaudit.live.recording import LiveRecording
from gradaudit.numerics.tensors import flat_tensors
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.operators import traits_of
from gradaudit.tape.record.builder import NameOf
from gradaudit.torch_api import distributed, private

# DTensor moves a shard to another dimension with this on an accelerator, and never on the host.
_WRAP_A_COLLECTIVE = ("_dtensor::shard_dim_alltoall",)


class RankCallListener(LiveCallListener):
    """Also notes a tensor being pickled, as for ``send_object_list``: that asks for its storage."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording = self._recording
        if func is Tensor.untyped_storage and recording.listening:
            assert isinstance(recording.builder, RankBuilder)
            recording.safely_unobserved(recording.builder.note_pickling, args[0])
        return super().__torch_function__(func, types, args, kwargs)


class RankOperatorListener(LiveOperatorListener):
    # The builder is told too, but cannot be asked: a long evaluation may replace it midway.
    _is_within_wrapper = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if distributed.is_working_out_shapes():
            return func(*args, **kwargs)
        if any(map(distributed.is_wrapper, types)):
            # The wrapper then calls operators on what it holds, and those come back here.
            if self._is_within_wrapper:
                return NotImplemented
            return self._on_wrappers(func, args, kwargs)
        if traits_of(func).name in _WRAP_A_COLLECTIVE:
            return self._look_inside(func, args, kwargs)
        if traits_of(func).communicates:
            return self._communicate(func, types, args, kwargs)
        with private.no_function_modes():
            if self._recording.safely(self._builder.takes_delivery, func, args):
                return func(*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _look_inside(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record the views and the collective inside an operator, which also waits for that."""
        with private.no_function_modes():
            with self:
                result = private.call_composite_kernel(func, *args, **kwargs)
            self._recording.safely(self._builder.aliasing.arrive, flat_tensors(result))
        return result

    def _on_wrappers(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recording, tensors = self._recording, flat_tensors([args, list(kwargs.values())])
        with private.no_function_modes():
            is_admitted = recording.admits(func, args, kwargs)
            builder, is_tracked = self._builder, None
            if is_admitted:
                is_tracked = recording.safely(builder.before_wrapped, func, tensors)
            start = len(builder.tape.ops)
            self._is_within_wrapper = builder.is_within_wrapper = True
            try:
                with self:
                    result = func(*args, **kwargs)
            finally:
                self._is_within_wrapper = builder.is_within_wrapper = False
            if is_tracked is not None:
                on_parts = any(map(distributed.is_dtensor, tensors))
                recording.safely(builder.after_wrapped, result, is_tracked, start, on_parts)
        return result

    def _communicate(
        self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        recording, after = self._recording, None
        with private.no_function_modes():
            if recording.admits(func, args, kwargs):
                after = recording.safely(self._builder.before_communication, func, args, kwargs)
            if after is not None:
                result = self._run(func, args, kwargs)
                recording.safely(after, result)
                return result
        return super().__torch_dispatch__(func, types, args, kwargs)

    @property
    def _builder(self) -> RankBuilder:
        assert isinstance(self._recording.builder, RankBuilder)
        return self._recording.builder


class RankRecording(LiveRecording):
    """``frozen`` are the parameters that nothing gathers or frees, so that they need no copy."""

    operator_listener, call_listener = RankOperatorListener, RankCallListener
    builder: RankBuilder

    def __init__(
        self,
        name_of: NameOf,
        budget: MemoryBudget,
        listener: TensorListener,
        frozen: Container[Tensor],
    ) -> None:
        self._frozen = frozen
        super().__init__(name_of, budget, listener)

    def end_at(self, roots: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> None:
        self.safely_unobserved(self.builder.arrive_at, roots, seeds)
        super().end_at(roots, seeds)

    def _new_builder(self) -> RankBuilder:
        return RankBuilder(self._name_of, self._budget, self._frozen)

    def _new_compiled_call(self, function: Callable[..., Any], *arguments: Any) -> CompiledCall:
        self.builder.use_unrecorded(private.tree_leaves(arguments))
        return super()._new_compiled_call(function, *arguments)
