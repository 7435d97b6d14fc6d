"""What is known of each parameter. It is identified by its tensor, and never by its name."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from gradaudit.numerics.checksums import checksums
from gradaudit.numerics.reductions import sample
from gradaudit.numerics.tensors import is_freed
from gradaudit.torch_api.deepspeed import stored_part
from gradaudit.torch_api.distributed import finished_inner


@dataclass(eq=False)
class Tracked:
    tensor: Tensor
    name: str = ""  # for reports alone
    in_model: bool = False
    ever_in_model: bool = False
    ever_reached: bool = False  # by a backward
    ever_stepped: bool = False  # by an optimizer
    is_partitioned: bool = False  # by DeepSpeed, so that its ``.grad`` says nothing
    # What each observer keeps of it. Here it is freed together with the model and the optimizer.
    observed: dict[type, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.key = id(self.tensor)

    @property
    def weight(self) -> Tensor:
        return local(stored_part(self.tensor))

    @property
    def gradient(self) -> Tensor | None:
        gradient = self.tensor.grad
        return None if gradient is None else local(gradient)


Masks = dict[Tracked, Tensor | None]
"""Parameters, each with the elements that are meant, or None for all of them."""


def local(tensor: Tensor) -> Tensor:
    """Return this rank's own part of a tensor, dense and outside autograd."""
    tensor = finished_inner(tensor).detach()
    if is_freed(tensor):
        return tensor.new_empty(0)
    return tensor.to_dense() if tensor.is_sparse or tensor.is_sparse_csr else tensor


def weights_sample(parameters: Collection[Tracked]) -> dict[int, int]:
    """Return a number for each parameter's key, which changes when its weights move."""
    sums = checksums(sample(parameter.weight) for parameter in parameters)
    return {parameter.key: number for parameter, number in zip(parameters, sums, strict=True)}
