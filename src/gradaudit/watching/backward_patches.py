"""The patches through which each call of ``backward`` is heard, however it is written."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradaudit.torch_api.patches import Patch
from gradaudit.watching.backward_audit import BackwardCall
from gradaudit.watching.step_hooks import uncompiled

Backward = Callable[..., None]


def backward_patches(
    before_method: Callable[[], None], hear: Callable[[BackwardCall, Callable[[], None]], None]
) -> dict[Patch, Any]:
    """``hear`` gets each call, whose roots may be edges of the graph, and a way to run it.

    ``before_method`` must take our function mode off: torch routes ``Tensor.backward`` through it,
    which would pin it there.
    """

    def around_method(original: Backward) -> Backward:
        @wraps(original)
        def backward(*args: Any, **kwargs: Any) -> None:
            before_method()
            original(*args, **kwargs)

        return uncompiled(backward)

    def around_function(original: Backward) -> Backward:
        @wraps(original)
        def backward(
            tensors: Any,
            grad_tensors: Any = None,
            retain_graph: bool | None = None,
            create_graph: bool = False,
            grad_variables: Any = None,
            inputs: Any = None,
        ) -> None:
            # A generator can be read only once.
            tensors, inputs = _reusable(tensors), _reusable(inputs)
            grad_tensors = _reusable(grad_tensors)
            arguments = tensors, grad_tensors, retain_graph, create_graph, grad_variables, inputs
            roots = _listed(tensors)
            given = grad_variables if grad_tensors is None else grad_tensors
            seeds = [None] * len(roots) if given is None else _listed(given)
            restricted = None if inputs is None else _listed(inputs)
            call = BackwardCall(roots, seeds, restricted, bool(retain_graph or create_graph))
            hear(call, partial(original, *arguments))

        return uncompiled(backward)

    return {Patch.TENSOR_BACKWARD: around_method, Patch.AUTOGRAD_BACKWARD: around_function}


def _reusable(given: Any) -> Any:
    return tuple(given) if isinstance(given, Iterator) else given


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return list(given.values())
    return [given] if isinstance(given, Tensor | GradientEdge) else list(given)
