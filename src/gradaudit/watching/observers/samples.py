"""Takes some elements of each parameter around its update, to see what the step did to them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradaudit.numerics import thresholds
from gradaudit.numerics.joined_copies import moved_together
from gradaudit.numerics.reductions import sample
from gradaudit.torch_api.distributed import placements_of
from gradaudit.watching.step_record import Update, UpdateSample
from gradaudit.watching.tracked import Tracked, local


def sample_before(
    update: Update,
    optimizer: Optimizer,
    parameters: Sequence[Tracked],
    stock: type | None,
    with_state: bool,
) -> None:
    """``stock`` is the class whose rule is about to run, if it is one of torch's own."""
    by_key = {parameter.key: parameter for parameter in parameters}
    scale = getattr(optimizer, "grad_scale", None)  # a fused step divides by it
    divisor = None if scale is None else float(scale)
    listed: set[int] = set()
    samples: dict[Tracked, UpdateSample] = {}
    for group in optimizer.param_groups:
        settings = {key: _plain(item) for key, item in group.items() if key != "params"}
        for tensor in group["params"]:
            if tensor.grad is None or id(tensor) not in by_key or not local(tensor).numel():
                continue
            if placements_of(tensor.grad) != placements_of(tensor):
                continue  # the step itself gets the rest of this rank's gradient from the others
            is_ordinary = id(tensor) not in listed and not tensor.grad.is_sparse
            listed.add(id(tensor))
            state = _state(optimizer, tensor) if stock and with_state else None
            stock_class = stock if is_ordinary else None
            samples[by_key[id(tensor)]] = UpdateSample(
                _elements(tensor), _elements(tensor.grad), settings, stock_class, state
            )
    _move_to_host(list(samples.values()))
    for taken in samples.values():
        taken.gradient = taken.gradient if divisor is None else taken.gradient / divisor
    update.samples.update(samples)


def sample_after(update: Update) -> None:
    due = {p: taken for p, taken in update.samples.items() if taken.new_weight is None}
    new_weights = moved_together(_elements(parameter.tensor) for parameter in due)
    for taken, new_weight in zip(due.values(), new_weights, strict=True):
        taken.new_weight = new_weight


def _move_to_host(samples: list[UpdateSample]) -> None:
    """Replace each of their tensors with its copy on the host, all in one copy."""
    tables = [table for taken in samples for table in (vars(taken), taken.state or {})]
    places = [(table, key) for table in tables for key in table if isinstance(table[key], Tensor)]
    on_host = moved_together(table[key] for table, key in places)
    for (table, key), tensor in zip(places, on_host, strict=True):
        table[key] = tensor


def _state(optimizer: Optimizer, tensor: Tensor) -> dict[str, Any]:
    state = optimizer.state.get(tensor, {})
    return {k: _elements(item) if isinstance(item, Tensor) else item for k, item in state.items()}


def _elements(tensor: Tensor) -> Tensor:
    tensor = local(tensor)
    if tensor.numel() > thresholds.SAMPLED_ELEMENTS:
        flat = tensor.flatten()  # a kernel's faults gather in its last, partial block
        tensor = torch.cat([sample(flat), flat[-thresholds.LAST_ELEMENTS_SAMPLED :]])
    return tensor.to(memory_format=torch.contiguous_format, copy=True)


def _plain(setting: Any) -> Any:
    if type(setting) is tuple:
        return tuple(map(_plain, setting))
    return setting.item() if isinstance(setting, Tensor) and setting.numel() == 1 else setting
