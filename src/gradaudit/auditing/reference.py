"""Holds an operator against a plain implementation of it.

A wrong forward with a matching backward is consistent with itself, so only this shows it. The truth
is the reference in float64, and the tolerance is how far the reference itself is from that truth
in the operator's dtype.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gradaudit.auditing.compiled.in_a_loss import check_compiled_code
from gradaudit.auditing.generators import generators_within_reach
from gradaudit.auditing.operator_trial import (
    Trial,
    is_continuous,
    named_outputs,
    own_parameters,
    random_gradient,
    writable_copy,
)
from gradaudit.auditing.progress import show_progress
from gradaudit.auditing.saved_state import SavedState
from gradaudit.numerics import thresholds
from gradaudit.numerics.affected_weights import AffectedWeights
from gradaudit.numerics.noise import Difference, eps, jitter_amplitude
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.random_pool import draw, seed_of
from gradaudit.numerics.reductions import finite, norm
from gradaudit.numerics.tensors import dense, is_plain, laid_out
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import is_out_of_memory, raise_if_out_of_memory
from gradaudit.report.finding import Finding, Severity, percent
from gradaudit.report.report import Report
from gradaudit.report.unchecked import Unchecked
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.interrupts import call_interruptibly
from gradaudit.torch_api.patches import applied
from gradaudit.torch_api.training_hooks import compiled_call_patches, substituted

_RULE = "reference-mismatch"


@dataclass
class _Run:
    """What one call gave."""

    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]  # by the name of the input or parameter


def compare_with_reference(
    trial: Trial, reference: Callable[..., object], acceptance: Acceptance, report: Report
) -> None:
    """Add to a trial's report the outputs and gradients that differ from the reference's."""
    show_progress("comparing with the reference")
    try:
        with torch.inference_mode(False):
            comparison = _Comparison(trial, reference)
            findings = list(comparison.findings())
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        unchecked = Unchecked()
        unchecked.mark_failure("the comparison with the reference", error)
        report.unchecked += unchecked.items
        return
    origin = _origin_of(trial.operator.fn)
    for finding in findings:
        finding.location = next(iter(origin.locations()), None)
        finding.reason = acceptance.reason(_RULE, origin.scopes(), finding.parameters)
        finding.severity = Severity.INTENDED if finding.reason else Severity.ERROR
        report.findings.append(finding)
    if comparison.reference_is_compiled and not trial.condition:
        _check_compiled_reference(trial, reference, acceptance, report)


def _check_compiled_reference(
    trial: Trial, reference: Callable[..., object], acceptance: Acceptance, report: Report
) -> None:
    """The operator was held against the reference's eager form, so hold its compiled form too."""
    operator = copy(trial.operator)
    parameters, modules = own_parameters(reference)
    operator.fn, operator.parameters = reference, parameters or operator.parameters
    operator.modules = [*operator.modules, *modules]
    loss, unchecked, found = Trial(operator).loss(), Unchecked(), Report()
    with unchecked.guard("the compiled reference"), ExitStack() as stack:
        stack.callback(loss.release)
        tape = loss.record()
        with private.analysing():
            check_compiled_code(loss, tape, acceptance, found, trial)
    for finding in found.findings:
        finding.label = "this calls the compiled reference"
    report.findings += found.findings
    report.unchecked += unchecked.items


class _Comparison:
    def __init__(self, trial: Trial, reference: Callable[..., object]) -> None:
        self._trial, self._reference = trial, reference
        self.reference_is_compiled = False
        self._leaves = trial.leaves()
        self._grad_outputs: dict[str, Tensor] = {}
        self._compared: list[str] = []  # the operator's outputs, in the reference's order
        self._ours = self._run(trial.operator.fn, self._leaves, is_reference=False)

    def findings(self) -> Iterator[Finding]:
        truth, errors = self._truth_and_errors()
        wrong_values = False
        for name, true in truth.outputs.items():
            own_errors = [error.outputs[name] for error in errors]
            finding = _judge(name, self._ours.outputs[name], true, own_errors, is_value=True)
            if finding is not None:
                wrong_values = True
                yield finding
        if wrong_values:
            return  # then its gradients say nothing new
        for name, true in truth.gradients.items():
            if name in self._ours.gradients:
                own_errors = [error.gradients[name] for error in errors]
                finding = _judge(name, self._ours.gradients[name], true, own_errors, is_value=False)
                if finding is not None:
                    yield finding

    def _truth_and_errors(self) -> tuple[_Run, list[_Run]]:
        """The reference's best result, and samples of its own error, at and around the inputs."""
        try:
            with applied(compiled_call_patches(self._note_compiled_code, lambda _: None)):
                plain = self._run(self._reference, self._leaves)
        except Exception:
            if not self._trial.strides:
                raise
            # The operator takes these strides, though its reference does not.
            self._leaves = replace(self._trial, strides={}).leaves()
            plain = self._run(self._reference, self._leaves)
        truth = self._in_float64(self._leaves)
        errors = [] if truth is None else [_minus(plain, truth)]
        for seed in range(len(errors), thresholds.NOISE_SAMPLES):
            nudged = {
                name: _nudged(leaf, seed_of(seed, n))
                for n, (name, leaf) in enumerate(self._leaves.items())
            }
            # Without float64, what one rounding of the inputs does stands in for that error.
            exact = self._in_float64(nudged) if truth else None
            errors.append(_minus(self._run(self._reference, nudged), exact or plain))
        return truth or plain, errors

    def _note_compiled_code(self, *_: object) -> None:
        self.reference_is_compiled = True

    def _in_float64(self, leaves: dict[str, Tensor]) -> _Run | None:
        wide = {name: _widened(leaf) for name, leaf in leaves.items()}
        try:
            with _widened_module(self._reference):
                return self._run(self._reference, wide)
        except Exception as error:  # it holds tensors of its own, or has no such kernel
            raise_if_out_of_memory(error)
            return None

    def _run(
        self, fn: Callable[..., object], leaves: dict[str, Tensor], is_reference: bool = True
    ) -> _Run:
        """Call a function and its backward, and undo whatever that changed."""
        operator = self._trial.operator
        parameters, modules = own_parameters(fn)
        # A plain function may read the parameters of the module under test.
        wanted = (parameters or operator.parameters) | {
            name: leaf for name, leaf in leaves.items() if leaf.requires_grad
        }
        state = SavedState({}, modules, generators_within_reach(fn))
        with state.borrowed(snapshots=False) as recording, private.with_gradients():
            recording.writes_only = True
            copies = {id(one.tensor): writable_copy(leaves[one.name]) for one in operator.inputs}
            with recording.forward():
                outputs = named_outputs(operator.call(fn, copies))
            if is_reference:
                outputs = self._under_our_names(outputs)
            values = {name: dense(tensor).detach().clone() for name, tensor in outputs.items()}
            self._compared = self._compared or [n for n, t in outputs.items() if t.requires_grad]
            return _Run(values, self._gradients(outputs, wanted, is_reference))

    def _under_our_names(self, theirs: dict[str, Tensor]) -> dict[str, Tensor]:
        """A reference may leave out the outputs that carry no gradient, such as statistics."""
        for names in (list(self._ours.outputs), self._compared, self._trial.output_names):
            if len(names) == len(theirs):
                return dict(zip(names, theirs.values(), strict=True))
        raise UsageError(
            f"reference returns {len(theirs)} tensors, and fn returns {len(self._ours.outputs)}"
        )

    def _gradients(
        self, outputs: dict[str, Tensor], wanted: dict[str, Tensor], is_reference: bool
    ) -> dict[str, Tensor]:
        if not is_reference:
            self._grad_outputs = {
                name: random_gradient(dense(tensor).detach(), n)
                for n, (name, tensor) in enumerate(outputs.items())
                if tensor.requires_grad
            }
        pairs = [
            (dense(tensor), self._grad_outputs[name].to(tensor.dtype, copy=True))
            for name, tensor in outputs.items()
            if tensor.requires_grad
            and name in self._grad_outputs
            and self._grad_outputs[name].shape == tensor.shape
        ]
        if not pairs:
            return {}
        roots, seeds = zip(*pairs, strict=True)
        found = call_interruptibly(
            torch.autograd.grad, roots, list(wanted.values()), seeds, allow_unused=True
        )
        gradients = {}
        for (name, tensor), gradient in zip(wanted.items(), found, strict=True):
            if gradient is not None:
                # A kernel may return an input's own memory, which is about to be put back.
                gradients[name] = dense(gradient).detach().clone()
            elif name in self._leaves or not is_reference:  # a reference may have its own weights
                gradients[name] = torch.zeros_like(dense(tensor))
        return gradients


def _judge(
    name: str, ours: Tensor, true: Tensor, own_errors: list[Tensor], is_value: bool
) -> Finding | None:
    what = name if is_value else f"the gradient of {name}"
    finding = Finding(_RULE, Severity.ERROR, "", on_operator=True)
    finding.label = f"{what} differs from the reference's"
    if ours.shape != true.shape:
        shapes = f"{tuple(ours.shape)}, and the reference's {tuple(true.shape)}"
        finding.message = f"{what} has shape {shapes}"
        return finding
    wrong, difference = _wrong_elements(ours, true, own_errors)
    if not wrong.any():
        return None
    affected = AffectedWeights()
    affected.add(name, wrong)
    finding.parameters, finding.regions, finding.heat = [name], affected.regions, affected.heat
    finding.message = (
        f"{what} is not the reference's in {affected.weights:,} of {wrong.numel():,} elements"
    )
    if difference.significant is not None:
        finding.error, finding.noise = difference.size, difference.noise
        finding.evidence = (
            f"they differ by {difference.size:.1e}; in {str(ours.dtype).removeprefix('torch.')} "
            f"the reference's own error is {difference.noise:.0e}"
        )
        if size := norm(finite(true)):
            finding.relative_error = difference.size / size
            finding.message += f" (off by {percent(finding.relative_error)})"
    return finding


def _wrong_elements(
    ours: Tensor, true: Tensor, own_errors: list[Tensor]
) -> tuple[Tensor, Difference]:
    if not is_continuous(ours):  # unless the reference's own decision hangs on rounding
        settled = torch.stack(own_errors).eq(0).all(0)
        return (ours != true) & settled, Difference(0.0, 0.0, None)
    true = Precision.DOUBLE.cast(true)
    gap = finite(Precision.DOUBLE.cast(ours) - true)
    # A reference can be exact by luck, so the rounding of the result itself always counts.
    rounding = jitter_amplitude(eps(ours.dtype)) * finite(true).abs()
    samples = [gap + error.abs() + rounding for error in own_errors]
    difference = Difference.judge([gap, *samples])
    wrong = ours.isfinite() != true.to(ours.dtype).isfinite()
    if difference.significant is not None:
        wrong |= difference.significant
    return wrong, difference


def _minus(first: _Run, second: _Run) -> _Run:
    def gaps(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: finite(Precision.DOUBLE.cast(tensor) - theirs[name])
            if is_continuous(tensor)
            else tensor != theirs[name]
            for name, tensor in ours.items()
        }

    return _Run(gaps(first.outputs, second.outputs), gaps(first.gradients, second.gradients))


def _widened(leaf: Tensor) -> Tensor:
    return Precision.DOUBLE.cast(leaf.detach()).requires_grad_(leaf.requires_grad)


def _widened_module(fn: Callable[..., object]) -> AbstractContextManager[object]:
    owner = getattr(fn, "__self__", fn)
    if not isinstance(owner, nn.Module):
        return nullcontext()
    tensors = {name: _widened(t) for name, t in (*owner.named_parameters(), *owner.named_buffers())}
    return substituted(owner, tensors)


def _nudged(leaf: Tensor, seed: int) -> Tensor:
    """The tensor with each element about one rounding nearer to zero, so still in its domain."""
    if not is_continuous(leaf) or not is_plain(leaf):
        return leaf
    factor = 1 - eps(leaf.dtype) * Precision.DOUBLE.cast(draw(leaf, seed).abs())
    moved = (leaf.detach() * factor).to(leaf.dtype)
    return laid_out(moved, leaf.stride()).requires_grad_(leaf.requires_grad)


def _origin_of(fn: Callable[..., object]) -> Origin:
    """The forward of a Function or module, or else the function itself."""
    owner = getattr(fn, "__self__", fn)
    return Origin(()).at_definition(getattr(owner, "forward", fn))
