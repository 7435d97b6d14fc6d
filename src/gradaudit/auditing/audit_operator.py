"""The audit of a kernel or layer, with no loss around it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.auditing.analysis import HandedInput
from gradaudit.auditing.audit_loss import examine_loss
from gradaudit.auditing.inputs import trainable
from gradaudit.auditing.loss import Loss
from gradaudit.auditing.running_watches import unwatched
from gradaudit.numerics import thresholds
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.tensors import Geometry, dense, is_plain, laid_out
from gradaudit.report.acceptance import Acceptance, AcceptEntries
from gradaudit.report.errors import UsageError
from gradaudit.report.report import Report
from gradaudit.torch_api import private
from gradaudit.torch_api.interrupts import call_interruptibly, interrupts_deferred


class _WeightedSum(torch.autograd.Function):
    """A weighted sum whose backward hands over the weights in a chosen memory layout."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, weights: Tensor, strided: bool) -> Tensor:
        ctx.weights, ctx.strided = weights, strided
        products = (Precision.SINGLE.cast(output) * weights.conj()).real
        return torch.where(products.isfinite(), products, 0).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        gradient = (ctx.weights * scale).to(ctx.weights.dtype)
        return laid_out(gradient, _scattered(gradient.shape) if ctx.strided else None), None, None


@interrupts_deferred()
@unwatched()
def audit_op(
    fn: Callable[..., object], *inputs: object, accept: AcceptEntries = None, **kwargs: object
) -> Report:
    """Check that the backward of ``fn(*inputs, **kwargs)`` is the derivative of its outputs.

    Seeded random upstream gradients, contiguous and strided, go into each output alone and into
    all together. Judged are the inputs that require a gradient and, if ``fn`` is a module, its
    parameters; if there are none of either, all floating-point inputs.
    """
    if not callable(fn):
        raise UsageError(f"fn must be a function or a module, not {type(fn).__name__}")
    acceptance, call = Acceptance(accept), _OperatorUnderTest(fn, inputs, kwargs)
    scope = "these inputs, under random upstream gradients"
    reports = []
    for chosen, strided in call.trials():
        loss = Loss(partial(call.weighted_sum, chosen, strided), call.parameters, call.modules)
        call.handed_over = []
        reports.append(examine_loss(loss, acceptance, scope, call.handed_over))
    return _merged(reports)


class _OperatorUnderTest:
    def __init__(
        self, fn: Callable[..., object], inputs: Sequence[object], kwargs: dict[str, object]
    ) -> None:
        self._fn, self._arguments = fn, (inputs, kwargs)
        self._outputs = 1
        self.handed_over: list[HandedInput] = []  # in the first call of each trial
        owner = getattr(fn, "__self__", fn)
        own: dict[str, Tensor] = (
            dict(owner.named_parameters()) if isinstance(owner, nn.Module) else {}
        )
        self.modules = list(owner.modules()) if isinstance(owner, nn.Module) else []
        named = dict(_named_tensors("inputs", inputs))
        for key, value in kwargs.items():
            named.update(_named_tensors(key, value))
        asked = any(tensor.requires_grad for tensor in (*named.values(), *own.values()))
        self._copies: dict[int, Tensor] = {}
        for name, tensor in named.items():
            real = tensor.is_floating_point() or tensor.is_complex()
            if (tensor.requires_grad if asked else real) and id(tensor) not in self._copies:
                copy = laid_out(tensor, tensor.stride() if is_plain(tensor) else None)
                own[name] = self._copies[id(tensor)] = copy.requires_grad_()
        if not any(tensor.requires_grad for tensor in own.values()):
            raise UsageError("there is no floating-point input or trainable parameter to audit")
        self.parameters = trainable(own)[0]

    def trials(self) -> Iterator[tuple[int | None, bool]]:
        """Which output gets a gradient, with None for all, and whether it is strided."""
        yield from ((None, False), (None, True))
        if self._outputs > 1:
            for index in range(self._outputs):
                yield from ((index, False), (index, True))

    def weighted_sum(self, chosen: int | None, strided: bool) -> Tensor:
        inputs, kwargs = private.tree_map(self._stand_in, self._arguments)
        leaves = private.tree_leaves(call_interruptibly(self._fn, *inputs, **kwargs))
        outputs = [
            dense(leaf)
            for leaf in leaves
            if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())
        ]
        # Side outputs that autograd is told to skip, like a kernel's statistics, promise nothing.
        outputs = [output for output in outputs if output.requires_grad] or outputs
        if not outputs:
            raise UsageError("fn must return a floating-point tensor, or a collection with one")
        with private.unobserved():
            if any(output.isnan().any() for output in outputs):
                raise UsageError("fn returned NaN, so it has no derivative at these inputs")
            if not any(output.isfinite().any() for output in outputs):
                raise UsageError("fn returned no finite value, so there is nothing to check")
        self._outputs = len(outputs)
        total: Any = 0
        for index, output in enumerate(outputs):
            if chosen in (None, index):
                with private.unobserved():
                    weights = _weights(output, seed=2 * index + strided)
                total = total + _WeightedSum.apply(output, weights, strided)  # type: ignore[no-untyped-call]
        return total  # type: ignore[no-any-return]

    def _stand_in(self, item: object) -> object:
        copy = self._copies.get(id(item))
        if copy is None:
            return item
        # A clone may be changed in place, as a leaf may not; but it keeps only dense strides.
        keeps_layout = is_plain(copy) and Geometry.of(copy).span == copy.numel()
        if not keeps_layout:
            return copy
        clone = copy.clone()
        name = next(name for name, leaf in self.parameters.items() if leaf is copy)
        if all(handed.name != name for handed in self.handed_over):
            self.handed_over.append(HandedInput(name, clone, private.version(clone)))
        return clone


def _named_tensors(name: str, item: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(item, Tensor):
        yield name, item
    elif isinstance(item, list | tuple | dict):
        for key, inner in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _named_tensors(f"{name}[{key!r}]", inner)


def _weights(output: Tensor, seed: int) -> Tensor:
    # Away from 0 and from 1, so that neither ignoring them nor dropping them goes unseen.
    weights = thresholds.OUTPUT_WEIGHT_SCALE * draw(output, seed, away_from_zero=True)
    if output.is_complex():
        weights = torch.complex(weights, draw(output, seed_of(seed, 1)))
    return weights.to(output.dtype) * output.isfinite()


def _scattered(shape: torch.Size) -> tuple[int, ...]:
    """Column-major strides with a gap after every element."""
    strides, step = [], 2
    for size in shape:
        strides.append(step)
        step *= max(size, 1)
    return tuple(strides)


def _merged(reports: list[Report]) -> Report:
    merged = Report(coverage=reports[0].coverage)
    merged.unchecked = list(dict.fromkeys(item for r in reports for item in r.unchecked))
    for finding in (f for report in reports for f in report.findings if f.rule != "silent-term"):
        finding.term = None
        key = (finding.rule, finding.location, finding.severity)
        twin = next((f for f in merged.findings if (f.rule, f.location, f.severity) == key), None)
        if twin is None:
            merged.findings.append(finding)
        else:
            twin.regions = finding.regions | twin.regions
            twin.parameters = list(dict.fromkeys(twin.parameters + finding.parameters))
    return merged
