"""What is known of each parameter. It is identified by its tensor, and never by its name."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Size, Tensor

from gradaudit.numerics.checksums import checksums
from gradaudit.numerics.fingerprints import Fingerprints, Flags
from gradaudit.numerics.readings import Numbers
from gradaudit.numerics.reductions import sample
from gradaudit.numerics.tensors import computable, is_freed, stored_entries
from gradaudit.torch_api.deepspeed import stored_part, whole_shape
from gradaudit.torch_api.distributed import finished_inner, inner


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

    def spread(self, prints: Fingerprints, entries: Numbers | Flags) -> Tensor | None:
        """Return one entry for each number of its fingerprint, spread over its own elements."""
        return prints.as_tensor(self.key, entries, inner(stored_part(self.tensor)))


Masks = dict[Tracked, Tensor | None]
"""Parameters, each with the elements that are meant, or None for all of them."""


def local(tensor: Tensor) -> Tensor:
    """Return this rank's own part of a tensor, dense and outside autograd."""
    tensor = finished_inner(tensor).detach()
    if is_freed(tensor):
        return tensor.new_empty(0)
    return tensor.to_dense() if tensor.is_sparse or tensor.is_sparse_csr else tensor


def numbers_of(tensor: Tensor) -> Tensor:
    """Return what this process stores of a tensor, in a form that any reduction takes."""
    tensor = finished_inner(tensor)
    return tensor.new_empty(0) if is_freed(tensor) else computable(stored_entries(tensor))


def weight_prints(parameters: Iterable[Tracked]) -> Fingerprints:
    return Fingerprints([(p.key, stored_part(p.tensor)) for p in parameters])


def gradient_prints(parameters: Iterable[Tracked], with_norms: bool = False) -> Fingerprints:
    """Those without a gradient are left out."""
    gradients = [(p.key, gradient) for p in parameters if (gradient := p.tensor.grad) is not None]
    return Fingerprints(gradients, with_norms)


def shapes_of(parameters: Iterable[Tracked]) -> dict[str, Size]:
    return {parameter.name: whole_shape(parameter.tensor) for parameter in parameters}


def weights_sample(parameters: Collection[Tracked]) -> dict[int, int]:
    """Return a number for each parameter's key, which changes when its weights move."""
    sums = checksums(sample(parameter.weight) for parameter in parameters)
    return {parameter.key: number for parameter, number in zip(parameters, sums, strict=True)}
