"""A loss term whose value is exactly 0 and whose gradient runs a state machine."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gradaudit.report.errors import UsageError


def phantom_identity(u: Tensor, C: float = 2**30) -> Tensor:
    """``(C + u) - C``: rounding makes its value 0, while autograd gives it a derivative of 1."""
    _require_real(u, "u")
    erased = _erase(u, C)
    _require_absorbed(erased, u, C, "u")
    return erased


def zero_loss(
    theta: Tensor, transition: Callable[[Tensor], Tensor], lr: float = 1.0, C: float | None = None
) -> Tensor:
    """A term of value 0 under which one SGD step at ``lr`` turns theta into ``transition(theta)``.

    ``C=None`` picks a constant that absorbs both the state and the update.
    """
    _require_real(theta, "theta")
    if not 0 < lr < math.inf:
        raise UsageError(f"lr must be positive and finite, not {lr}")
    # On a detached copy: the term's gradient does not need the transition's, which may be NaN.
    target = transition(theta.detach().clone())
    if not isinstance(target, Tensor) or target.shape != theta.shape:
        found = tuple(target.shape) if isinstance(target, Tensor) else type(target).__name__
        raise UsageError(f"the transition must return shape {tuple(theta.shape)}, not {found}")
    return term_with_gradient(theta, (theta - target.to(theta.dtype)) / lr, C)


def term_with_gradient(theta: Tensor, update: Tensor, C: float | None = None) -> Tensor:
    """A term of value 0 whose gradient with respect to theta is ``update``."""
    C = absorbing_constant(theta, update) if C is None else C
    erased_update, erased_state = _erase(update, C), _erase(theta, C)
    _require_absorbed(erased_state, theta, C, "the state")
    _require_absorbed(erased_update, update, C, "the update, (state - next state) / lr")
    return ((update - erased_update) * erased_state).sum()


def absorbed_interval(C: float, dtype: torch.dtype) -> tuple[float, float]:
    """The values that rounding erases beside a positive C: half the gap to each neighbour."""
    constant = torch.tensor(C, dtype=dtype)
    below, above = (constant.nextafter(constant.new_tensor(end)) for end in (0.0, math.inf))
    return (float(below) - float(constant)) / 2, (float(above) - float(constant)) / 2


def absorbing_constant(*tensors: Tensor) -> float:
    """A power of two that absorbs these tensors, with room to spare if their dtype has it."""
    dtype, largest = tensors[0].dtype, max(map(_largest, tensors))
    info = torch.finfo(dtype)
    widest = 2.0 ** (math.frexp(info.max)[1] - 1)
    if not largest <= widest * info.eps / 4:
        raise UsageError(
            f"no C in {dtype} can absorb values as large as {largest:g}; "
            "use smaller state, a larger lr or a wider dtype"
        )
    # Floats are twice as dense below a power of two, so the negative side sets the limit.
    needed = max(8 * largest, 32.0) * 4 / info.eps
    return widest if needed >= widest else 2.0 ** math.ceil(math.log2(needed))


def _erase(u: Tensor, C: float) -> Tensor:
    offset = torch.tensor(float(C), dtype=u.dtype, device=u.device)
    return (offset + u) - offset


def _largest(tensor: Tensor) -> float:
    return (
        float(tensor.detach().abs().nan_to_num(math.inf, math.inf).max()) if tensor.numel() else 0.0
    )


def _require_real(tensor: object, name: str) -> None:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise UsageError(f"{name} must be a floating-point tensor, not {found}")


def _require_absorbed(erased: Tensor, u: Tensor, C: float, what: str) -> None:
    if not (erased != 0).any():
        return
    if not abs(C) <= torch.finfo(u.dtype).max:
        raise UsageError(f"C={C:g} overflows {u.dtype}, so it cannot absorb {what}")
    low, high = absorbed_interval(abs(C), u.dtype)
    low, high = (low, high) if C >= 0 else (-high, -low)
    raise UsageError(
        f"C={C:g} cannot absorb {what}: in {u.dtype} it absorbs [{low:g}, {high:g}], and the "
        f"values span [{float(u.detach().min()):g}, {float(u.detach().max()):g}]; use a larger C"
    )
