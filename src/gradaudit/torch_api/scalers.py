"""What gradaudit needs to know of gradient scalers, and torch does not say in public."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from gradaudit.torch_api.autograd_graph import Graph

_SCALE = "gradaudit.scale"  # a key in the metadata of autograd's node
_OPS_AFTER_LOSS_SCALING = 4  # a scaler's multiplication is among the last of a loss


def mark_loss_scale(scaler: Any, losses: Iterable[Tensor]) -> None:
    """Leave a copy of a gradient scaler's factor on the nodes of the losses that it has scaled."""
    if scaler._scale is not None:
        scale = scaler._scale.clone()
        for node in filter(None, (loss.grad_fn for loss in losses)):
            metadata: Any = node.metadata
            metadata[_SCALE] = scale


def loss_scale_in(graph: Graph) -> Tensor | None:
    """Return the factor that a gradient scaler gave this loss, if one did."""
    node: Any = graph.nodes[0] if graph.nodes else None
    for _ in range(_OPS_AFTER_LOSS_SCALING):
        if node is None or _SCALE in node.metadata:
            return node and node.metadata[_SCALE]  # type: ignore[no-any-return]
        node = node.next_functions[0][0] if node.next_functions else None
    return None


def found_overflow(scaler: Any, optimizer: Optimizer) -> bool:
    """Whether a gradient scaler has seen a NaN or an infinity since its last update."""
    return any(map(bool, scaler._found_inf_per_device(optimizer).values()))


def expect_scaled_gradients(scaler: Any, optimizer: Optimizer) -> None:
    """Make a scaler forget that it has unscaled or stepped this optimizer, as ``update`` does."""
    scaler._per_optimizer_states[id(optimizer)]["stage"] = OptState.READY


def take_scale_back(optimizer: Optimizer) -> None:
    """Remove what a scaler lends to a fused optimizer for one step, after that step has raised.

    The next step would multiply its own scale by the one that was left.
    """
    for name in ("grad_scale", "found_inf"):
        vars(optimizer).pop(name, None)
