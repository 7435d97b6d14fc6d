"""Checks what the user hands to an audit."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.report.errors import UsageError

Parameters = nn.Module | Mapping[str, Tensor] | Iterable[Tensor] | Iterable[tuple[str, Tensor]]


def trainable(params: Parameters) -> tuple[dict[str, Tensor], list[nn.Module]]:
    """The tensors to audit by name, each once, and the modules that own them."""
    modules: list[nn.Module] = []
    named: dict[int, tuple[str, Tensor]] = {}
    for name, item in _entries(params):
        pairs = [(name, item)]
        if isinstance(item, nn.Module):
            modules += item.modules()
            pairs = list(item.named_parameters(prefix=name))
        for full_name, tensor in pairs:
            _require_leaf(full_name, tensor)
            if tensor.requires_grad:
                named.setdefault(id(tensor), (full_name.replace("_orig_mod.", ""), tensor))
    if not named:
        raise UsageError(
            "there is no trainable parameter to audit: params is empty, or none of its tensors "
            "has requires_grad=True"
        )
    return dict(named.values()), modules


def terms_of(result: object) -> dict[str, Tensor]:
    """The named scalar terms of whatever a loss function returned."""
    if isinstance(result, Mapping) and "loss" not in result:
        terms = {str(k): v for k, v in result.items() if not isinstance(v, int | float)}
    else:
        terms = {"loss": result["loss"] if isinstance(result, Mapping) else result}
    if not terms:
        raise UsageError("loss_fn returned a mapping without any tensor in it")
    for name, term in terms.items():
        what = "the loss" if name == "loss" else f"the term {name!r}"
        if not isinstance(term, Tensor):
            raise UsageError(
                f"{what} must be a scalar tensor, but loss_fn returned {type(term).__name__}"
            )
        if term.numel() != 1:
            hint = "; a model output has a loss only when given labels" if name == "logits" else ""
            raise UsageError(
                f"{what} must be a scalar, but has shape {tuple(term.shape)}; "
                f"reduce it with .mean() or .sum(){hint}"
            )
        if not term.is_floating_point():
            raise UsageError(f"{what} must be a real floating-point scalar, not {term.dtype}")
    return terms


def _entries(params: Any) -> list[tuple[str, Any]]:
    if isinstance(params, nn.Module):
        return [("", params)]
    if isinstance(params, Mapping):
        return [(str(name), item) for name, item in params.items()]
    if isinstance(params, Tensor):
        params = [params]
    if isinstance(params, str) or not isinstance(params, Iterable):
        raise UsageError(
            "params must be a module, a mapping of names to tensors or an iterable of tensors, "
            f"not {type(params).__name__}"
        )
    return [
        (str(item[0]), item[1])
        if isinstance(item, tuple) and len(item) == 2
        else (f"params[{n}]", item)
        for n, item in enumerate(params)
    ]


def _require_leaf(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise UsageError(f"parameter {name} must be a tensor, not {type(tensor).__name__}")
    if torch.nn.parameter.is_lazy(tensor):
        raise UsageError(f"parameter {name} is lazy; run the model once before auditing it")
    if tensor.requires_grad and not tensor.is_leaf:
        raise UsageError(
            f"parameter {name} is computed from other tensors, so no optimizer could move it; "
            "pass the leaf tensors"
        )
    if tensor.requires_grad and tensor.is_meta:
        raise UsageError(f"parameter {name} is on the meta device, and holds no values")
