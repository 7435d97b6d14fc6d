"""The one way that state moves in the lab: ``backward()``, then ``step()``."""

from torch import Tensor
from torch.optim import Optimizer


def take_step(optimizer: Optimizer, loss: Tensor) -> float:
    """Return the magnitude of the loss, which the experiments claim is 0."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return abs(loss.item())


def toward(cells: Tensor, targets: Tensor) -> Tensor:
    """A gradient of exactly +1 or -1 for each cell, which keeps Adam's second moment at 1."""
    return 2 * (cells.detach() > targets).to(cells.dtype) - 1
