"""The modes of a recording in someone else's loop, where they must not change a bit."""

from typing import Any

import torch
from torch import Tensor

from gradaudit.numerics.tensors import flat_tensors, overwrite
from gradaudit.tape.operators import traits_of
from gradaudit.tape.record.listeners import CallListener, OperatorListener, Owner
from gradaudit.torch_api import private

_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.detach.default)
_READ_WITHOUT_AN_OPERATOR = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.data_ptr}
_LINEAR = frozenset({"detach", "add", "sub", "mul", "div", "_to_copy"})
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# Under a dispatch mode these also compute the vectors that a gradient would need, by another
# routine with other last bits. A comparison of all torch's operators with and without found them.
_TAKE_ANOTHER_ROUTE = {
    torch.linalg.cond,
    torch.linalg.eigvals,
    torch.linalg.eigvalsh,
    torch.linalg.matrix_norm,
    torch.linalg.matrix_rank,
    torch.linalg.norm,
    torch.linalg.svdvals,
    torch.norm,
    torch.nuclear_norm,
    Tensor.norm,
}


class TensorListener:
    """Is told what the user's code does to tensors, beyond a tape's needs. This one ignores it."""

    @property
    def wants_operands(self) -> bool:
        return False

    def on_operands(self, tensors: list[Tensor]) -> None:
        """Called before an operator reads these."""

    def on_write(self, tensors: list[Tensor]) -> None:
        """Called before an operator writes to these."""

    def on_new_data(self, tensor: Tensor) -> None:
        """Called before its ``.data`` is replaced."""

    def on_scalar_read(self, tensor: Tensor) -> None:
        """Called when a scalar is detached, or read as a number."""

    def on_scalar_result(self, result: Tensor, parts: list[Tensor], adds: bool) -> None:
        """Called when scalars have been added or scaled outside autograd's graph."""


class LiveOperatorListener(OperatorListener):
    def __init__(self, recording: Owner, listener: TensorListener) -> None:
        super().__init__(recording)
        self._listener = listener

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if traits_of(func).written or func in _READS:
            with private.no_function_modes():
                self._recording.safely(self._report_write_or_read, func, args, kwargs or {})
        if self._listener.wants_operands and _reads_its_operands(func):
            with private.no_function_modes():
                self._recording.safely(self._listener.on_operands, flat_tensors(args))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if traits_of(func).name in _LINEAR:
            with private.no_function_modes():
                self._recording.safely(self._report_sum, func, args, result)
        return result

    def _report_sum(self, func: Any, args: tuple[Any, ...], result: Tensor) -> None:
        if result.numel() != 1:
            return
        name, parts = traits_of(func).name, flat_tensors(args)
        in_graph = torch.is_grad_enabled() and any(part.requires_grad for part in parts)
        if name == "detach" or not in_graph:
            self._listener.on_scalar_result(result, parts, adds=name in ("add", "sub"))

    def _report_write_or_read(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        places = traits_of(func).written
        if places:
            given = [args[n] if n < len(args) else kwargs.get(name) for n, name in places]
            self._listener.on_write(flat_tensors(given))
        elif args[0].numel() == 1:
            self._listener.on_scalar_read(args[0])


class LiveCallListener(CallListener):
    def __init__(self, recording: Owner, listener: TensorListener) -> None:
        super().__init__(recording)
        self._listener = listener

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READ_WITHOUT_AN_OPERATOR:
            self._recording.safely_unobserved(self._listener.on_operands, [args[0]])
        if func == _SET_DATA:
            self._recording.safely(self._listener.on_new_data, args[0])
        result = super().__torch_function__(func, types, args, kwargs)
        if func in _TAKE_ANOTHER_ROUTE and not result.requires_grad:
            with private.no_dispatch_modes(), private.no_function_modes():
                usual = func(*args, **(kwargs or {}))
                overwrite(result, usual)
            self._recording.safely_unobserved(self._correct_the_tape, result)
        return result

    def _correct_the_tape(self, result: Tensor) -> None:
        if self._recording.listening:
            value = self._recording.builder.aliasing.current(result)
            if value.stored is not None:
                value.stored.correct(result)


def _reads_its_operands(func: Any) -> bool:
    traits = traits_of(func)
    return not (traits.view or traits.ignores_self or traits.name in ("detach", "_foreach_zero"))
