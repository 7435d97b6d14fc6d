"""What gradaudit needs to know of optimizers, and torch does not say in public."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradaudit.torch_api.device_threads import call_stack

_LARGER_GRADIENT = 16.0


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def learning_rates(optimizer: Optimizer) -> list[float]:
    """Return each group's, or none if one is missing or would take a wait for a device."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    are_at_hand = all(
        isinstance(r, int | float) or (isinstance(r, Tensor) and r.is_cpu) for r in rates
    )
    return [float(rate or 0) for rate in rates] if are_at_hand else []


def fires_hooks(optimizer: object) -> bool:
    """A wrapper that skips the constructor of ``Optimizer`` has none."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def stock_class(optimizer: Optimizer) -> type | None:
    """The class of torch's own that this optimizer is, or inherits from."""
    kinds = (kind for kind in type(optimizer).__mro__ if kind is not Optimizer)
    return next((kind for kind in kinds if _is_stock(kind)), None)


def has_stock_step(kind: Any) -> bool:
    """Whether torch wrote a class's ``step``, beneath any hooks and decorators."""
    return _is_stock(inspect.unwrap(kind.step))


def run_stock_step(kind: type, group: dict[str, Any], state: dict[Tensor, Any]) -> None:
    """One step of torch's own code, which no hook and no patch of the constructor sees."""
    twin: Any = object.__new__(kind)
    twin.defaults, twin.param_groups, twin.state = group, [group], defaultdict(dict, state)
    twin._warned_capturable_if_run_uncaptured = True
    inspect.unwrap(twin.step.__func__)(twin)


def ignores_scale(optimizer: Any) -> bool:
    """Return whether its update hardly grows with the gradient, as Adam's does not.

    torch's own rules are tried on a toy. Any other may have side effects, and is not run.
    """
    kind = stock_class(optimizer)
    if kind is None or not has_stock_step(kind):
        states = (state.values() for state in optimizer.state.values() if isinstance(state, dict))
        return _has_second_moments(next(states, ()))
    moves = []
    for size in (1.0, _LARGER_GRADIENT):
        toy = torch.zeros(2, 2, dtype=torch.float32, device="cpu")
        toy.grad = torch.full_like(toy, size)
        plain = dict.fromkeys(("fused", "foreach", "capturable", "differentiable"), False)
        group = {**optimizer.defaults, **plain, "lr": 1.0, "params": [toy]}
        try:
            run_stock_step(kind, group, {})
        except (AttributeError, RuntimeError, TypeError):  # it needs a closure, or sparse gradients
            return False
        moves.append(float(toy.abs().max()))
    return moves[1] < 2 * moves[0]


def _has_second_moments(state: Iterable[object]) -> bool:
    """Return whether a state has a running size of the gradient, which is never negative."""
    tensors = (item for item in state if isinstance(item, Tensor) and item.numel() > 1)
    return any(item.is_floating_point() and item.any() and item.min() >= 0 for item in tensors)


def enclosing_optimizers(known: Iterable[Optimizer]) -> list[Any]:
    """The optimizers and wrappers whose ``step`` has been called and has not yet returned.

    The call stack stays right after an exception, which fires no hook. The ``step`` of a ``known``
    optimizer is found by its code. An unknown wrapper's can only be found by that name, since
    reading the variables of every frame would keep the user's tensors alive.
    """
    steps = (inspect.unwrap(type(each).step) for each in known)
    codes = [getattr(step, "__code__", None) for step in steps]
    found = []
    for frame in call_stack():
        code = frame.f_code
        if (code.co_name == "step" or code in codes) and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            if isinstance(owner, Optimizer) or _acts_as_optimizer(owner):
                found.append(owner)
    return found


class InnermostHooks:
    """Hooks that enclose the update alone, so that the user's own hooks fall outside them."""

    def __init__(
        self, optimizer: Optimizer, before: Callable[..., Any], after: Callable[..., Any]
    ) -> None:
        self._before: RemovableHandle = optimizer.register_step_pre_hook(before)
        self._after: RemovableHandle = optimizer.register_step_post_hook(after)

    def move_inside(self, optimizer: Any) -> bool:
        """Get past hooks that were registered later. Return whether there are other hooks."""
        before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
        before.move_to_end(self._before.id)
        after.move_to_end(self._after.id, last=False)
        return len(before) + len(after) > 2

    def remove(self) -> None:
        self._before.remove()
        self._after.remove()


def steps_taken(optimizer: Optimizer) -> int:
    """As the optimizer itself counts them; 0 if it does not."""
    counts = (state.get("step", 0) for state in optimizer.state.values() if isinstance(state, dict))
    return max(map(int, counts), default=0)


def _is_stock(item: Any) -> bool:
    return f"{getattr(item, '__module__', '')}.".startswith("torch.optim.")


def _acts_as_optimizer(item: object) -> bool:
    """An agent or a trainer may also have a ``step``, but it has no parameter groups."""
    has_groups = inspect.getattr_static(item, "param_groups", None) is not None
    return has_groups and hasattr(type(item), "zero_grad")
