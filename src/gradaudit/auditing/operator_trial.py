"""Makes a loss of an operator: its outputs, weighted by seeded random gradients."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.auditing.inputs import trainable
from gradaudit.auditing.loss import Loss, Output
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.tensors import (
    dense,
    has_overlaps,
    is_plain,
    laid_out,
    with_strides,
)
from gradaudit.report.errors import UsageError
from gradaudit.torch_api import private
from gradaudit.torch_api.interrupts import call_interruptibly

_OUTPUT_WEIGHT_SCALE = 0.8  # keeps random gradients away from 1, which a backward may assume

GRAD_OUTPUT = "grad_output"
Strides = tuple[int, ...]


@dataclass
class Input:
    """One tensor among an operator's arguments."""

    name: str
    position: int | None  # among the positional arguments
    tensor: Tensor
    judged: bool = False


@dataclass
class HandedInput:
    """The copy of an input that the operator was given."""

    name: str
    position: int | None
    original: Tensor
    tensor: Tensor
    version: int  # of the copy, before the call


class Operator:
    """A function and its arguments, as the user gave them."""

    def __init__(
        self, fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        if not callable(fn):
            raise UsageError(f"fn must be a function or a module, not {type(fn).__name__}")
        self.fn, self.arguments = fn, (tuple(args), dict(kwargs))
        self.parameters, self.modules = own_parameters(fn)
        inputs: dict[int, Input] = {}
        named: list[tuple[str, int | None, object]]
        named = [(f"inputs[{n}]", n, item) for n, item in enumerate(args)]
        named += [(key, None, item) for key, item in kwargs.items()]
        for outer_name, position, item in named:
            for name, tensor in _named_tensors(outer_name, item):
                inputs.setdefault(id(tensor), Input(name, position, tensor))
        self.inputs = list(inputs.values())
        asked = bool(self.parameters) or any(one.tensor.requires_grad for one in self.inputs)
        for one in self.inputs:
            one.judged = one.tensor.requires_grad if asked else is_continuous(one.tensor)
        if not self.parameters and not any(one.judged for one in self.inputs):
            raise UsageError("there is no floating-point input or trainable parameter to audit")

    def call(self, fn: Callable[..., object], stand_ins: Mapping[int, Tensor]) -> object:
        """Call a function with these arguments, but with other tensors, by their ``id``."""
        args, kwargs = private.tree_map(lambda item: stand_ins.get(id(item), item), self.arguments)
        return call_interruptibly(fn, *args, **kwargs)


@dataclass
class Trial:
    """One way to call an operator and to send gradient into it."""

    operator: Operator
    condition: str = ""  # how it differs from the plain call, for findings
    output: int | None = None  # the only one that gets a gradient
    strided_gradient: bool = False
    frozen: str | None = None  # the name of an input that needs no gradient
    strides: Mapping[str, Strides] = field(default_factory=dict)  # for inputs, by name
    second_order: bool = False
    overwrites: Collection[int | str] = ()
    # Facts of the first call.
    handed_inputs: list[HandedInput] = field(default_factory=list, init=False)
    output_names: list[str] = field(default_factory=list, init=False)

    def loss(self) -> Loss:
        leaves = self.leaves()
        parameters = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
        parameters = trainable(self.operator.parameters | parameters)[0]
        return Loss(
            lambda: self._weighted_sum(leaves, parameters),
            parameters,
            self.operator.modules,
            outputs=lambda: self._outputs(leaves, parameters),
        )

    @torch.inference_mode(False)
    def leaves(self) -> dict[str, Tensor]:
        """A copy of each input, by name, as this trial wants it."""
        leaves = {}
        for one in self.operator.inputs:
            stride = one.tensor.stride() if is_plain(one.tensor) else None
            leaf = laid_out(one.tensor, self.strides.get(one.name, stride))
            leaves[one.name] = leaf.requires_grad_(one.judged and one.name != self.frozen)
        return leaves

    def _weighted_sum(self, leaves: dict[str, Tensor], parameters: dict[str, Tensor]) -> Tensor:
        is_first_call = not self.output_names
        stand_ins = {}
        for one in self.operator.inputs:
            copy = stand_ins[id(one.tensor)] = writable_copy(leaves[one.name])
            if is_first_call and one.name in parameters and copy is not leaves[one.name]:
                version = private.version(copy)
                self.handed_inputs.append(
                    HandedInput(one.name, one.position, one.tensor.detach(), copy, version)
                )
        outputs = _judged_outputs(self.operator.call(self.operator.fn, stand_ins))
        if self.second_order:
            outputs = _gradients_of(outputs, parameters)
        self.output_names = list(outputs)
        total: Any = 0
        for index, output in enumerate(outputs.values()):
            if self.output in (None, index):
                with private.unobserved():
                    weights = random_gradient(output, 2 * index + self.strided_gradient)
                total = total + WeightedSum.apply(output, weights, self.strided_gradient)  # type: ignore[no-untyped-call]
        return total  # type: ignore[no-any-return]

    def _outputs(
        self, leaves: dict[str, Tensor], parameters: dict[str, Tensor]
    ) -> dict[str, Output]:
        """Every tensor that the operator returns, with the gradient that this trial gives it."""
        copies = {id(one.tensor): writable_copy(leaves[one.name]) for one in self.operator.inputs}
        outputs = named_outputs(self.operator.call(self.operator.fn, copies))
        if self.second_order:
            outputs = _gradients_of(outputs, parameters)
        gradients = {}
        for index, name in enumerate(self.output_names):
            if self.output in (None, index) and name in outputs:
                with private.unobserved():
                    weights = random_gradient(outputs[name], 2 * index + self.strided_gradient)
                    gradients[name] = _as_handed_over(weights, self.strided_gradient)
        return {name: Output(tensor, gradients.get(name)) for name, tensor in outputs.items()}


class WeightedSum(torch.autograd.Function):
    """A weighted sum whose backward hands over the weights in a chosen memory layout."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, weights: Tensor, strided: bool) -> Tensor:
        ctx.weights, ctx.strided = weights, strided
        products = (Precision.SINGLE.cast(output) * weights.conj()).real
        return torch.where(products.isfinite(), products, 0).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        gradient = (ctx.weights * scale).to(ctx.weights.dtype)
        return _as_handed_over(gradient, ctx.strided), None, None


def _as_handed_over(gradient: Tensor, strided: bool) -> Tensor:
    return laid_out(gradient, column_major(gradient.shape, gap=2) if strided else None)


def own_parameters(fn: Callable[..., object]) -> tuple[dict[str, Tensor], list[nn.Module]]:
    """The trainable parameters and the layers of a module, or of the owner of a method."""
    owner = getattr(fn, "__self__", fn)
    if not isinstance(owner, nn.Module):
        return {}, []
    parameters = {name: p for name, p in owner.named_parameters() if p.requires_grad}
    return dict(parameters), list(owner.modules())


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def named_outputs(result: object) -> dict[str, Tensor]:
    if isinstance(result, Tensor):
        return {"the output": result}
    return {name: dense(tensor) for name, tensor in _named_tensors("output", result)}


def writable_copy(leaf: Tensor) -> Tensor:
    """A copy with the same strides, which an operator may change in place as it may not a leaf."""
    if not is_plain(leaf) or has_overlaps(leaf):
        return leaf
    if leaf.is_contiguous():
        return leaf.clone()
    return with_strides(leaf, leaf.stride()).copy_(leaf)


def random_gradient(output: Tensor, seed: int) -> Tensor:
    # Away from 0 and from 1, so that neither ignoring it nor dropping it goes unseen.
    weights = _OUTPUT_WEIGHT_SCALE * draw(output, seed, away_from_zero=True)
    if output.is_complex():
        weights = torch.complex(weights, draw(output, seed_of(1, seed)))
    return weights.to(output.dtype) * output.isfinite()


def column_major(shape: Sequence[int], gap: int = 1) -> Strides:
    """The strides of a transposed tensor, with ``gap`` elements from each to the next."""
    strides = []
    for size in shape:
        strides.append(gap)
        gap *= max(size, 1)
    return tuple(strides)


def _named_tensors(name: str, item: object) -> Iterator[tuple[str, Tensor]]:
    for path, leaf in private.leaves_with_paths(item):
        if isinstance(leaf, Tensor):
            yield name + path, leaf


def _judged_outputs(result: object) -> dict[str, Tensor]:
    outputs = {n: dense(t) for n, t in named_outputs(result).items() if is_continuous(t)}
    # Side outputs that autograd is told to skip, like a kernel's statistics, promise nothing.
    outputs = {name: t for name, t in outputs.items() if t.requires_grad} or outputs
    if not outputs:
        raise UsageError("fn must return a floating-point tensor, or a collection with one")
    with private.unobserved():
        if any(output.isnan().any() for output in outputs.values()):
            raise NotFiniteError("fn returned NaN, so it has no derivative at these inputs")
        if not any(output.isfinite().any() for output in outputs.values()):
            raise NotFiniteError("fn returned no finite value, so there is nothing to check")
    return outputs


class NotFiniteError(UsageError):
    """The operator's outputs have no derivative."""


def _gradients_of(outputs: dict[str, Tensor], parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """The first derivatives, with a graph, as a gradient penalty takes them."""
    tensors = [tensor for tensor in outputs.values() if tensor.requires_grad]
    if not tensors:
        return outputs
    # They follow the weights, so the backward is also differentiated for its grad_output.
    parts = [dense(p).real.tanh().nan_to_num().mean() for p in parameters.values() if p.numel()]
    factor = 1 + sum(parts) / (2 * len(parts))
    grad_outputs = []
    for index, tensor in enumerate(tensors):
        with private.unobserved():
            weights = random_gradient(tensor, seed_of(2, index))
        grad_outputs.append((weights * factor).to(tensor.dtype))
    gradients = torch.autograd.grad(
        tensors, list(parameters.values()), grad_outputs, create_graph=True, materialize_grads=True
    )
    return {
        f"the gradient of {name}": dense(g) for name, g in zip(parameters, gradients, strict=True)
    }
