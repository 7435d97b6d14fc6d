"""The audit of a kernel or layer, with no loss around it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from gradaudit.auditing.audit_loss import entry_point, examine_loss
from gradaudit.auditing.call_budget import CallBudget
from gradaudit.auditing.operator_trial import (
    GRAD_OUTPUT,
    NotFiniteError,
    Operator,
    Strides,
    Trial,
    column_major,
)
from gradaudit.auditing.reference import compare_with_reference
from gradaudit.numerics.tensors import is_plain
from gradaudit.report.acceptance import Acceptance, AcceptEntries
from gradaudit.report.errors import UsageError
from gradaudit.report.finding import Finding, Severity
from gradaudit.report.report import InconsistentGradientError, Report, Verdict
from gradaudit.report.trust import TrustedModules

_SCOPE = "these inputs, under random upstream gradients"


@entry_point()
def audit_op(
    fn: Callable[..., object], *inputs: object, accept: AcceptEntries = None, **kwargs: object
) -> Report:
    """Check that the backward of ``fn(*inputs, **kwargs)`` is the derivative of its outputs.

    Seeded random upstream gradients, contiguous and strided, go into each output alone and into
    all together. Judged are the inputs that require a gradient and, if ``fn`` is a module, its
    parameters; if there are none of either, all floating-point inputs.
    """
    acceptance = Acceptance(accept)
    trials = _Trials(acceptance)
    trials.run_for_each_output(Trial(Operator(fn, inputs, kwargs)))
    acceptance.note_unmatched(trials.report)
    return trials.report


def assert_op(
    fn: Callable[..., object],
    inputs: tuple[object, ...],
    *,
    reference: Callable[..., object] | None = None,
    overwrites: Collection[int | str] = (),
    order: int = 1,
    accept: AcceptEntries = None,
    trust: TrustedModules = None,
) -> Report:
    """Test ``fn(*inputs)``, and raise an ``AssertionError`` unless the verdict is consistent.

    Beyond ``audit_op``, each input is frozen in turn, and strided inputs are tried if ``fn`` takes
    them. ``reference`` is a plain implementation, whose values and gradients ``fn`` must match.
    ``overwrites`` lists what ``fn`` destroys by design: positions of inputs, or ``"grad_output"``.
    ``order=2`` also checks second derivatives.
    """
    __tracebackhide__ = True
    _require_valid(inputs, reference, overwrites, order)
    with entry_point():
        plain = Trial(Operator(fn, inputs, {}), overwrites=tuple(overwrites))
        acceptance = Acceptance(accept, trust)
        trials = _Trials(acceptance, reference)
        trials.run_for_each_output(plain)
        trials.run_with_each_input_frozen(plain)
        trials.run_with_strided_inputs(plain)
        if order == 2:
            trials.run(replace(plain, condition="in the second derivative", second_order=True))
        acceptance.note_unmatched(trials.report)
    if trials.report.verdict is not Verdict.CONSISTENT:
        raise InconsistentGradientError(trials.report)
    return trials.report


class _Trials:
    """Runs trials of one operator, and merges what they find into one report."""

    def __init__(
        self, acceptance: Acceptance, reference: Callable[..., object] | None = None
    ) -> None:
        self.report = Report()
        self._acceptance, self._reference, self._budget = acceptance, reference, CallBudget()

    def run_for_each_output(self, plain: Trial) -> None:
        self.run(plain)
        strided = replace(plain, condition="when grad_output is strided", strided_gradient=True)
        self.run(strided)
        if len(plain.output_names) > 1:
            for index in range(len(plain.output_names)):
                self.run(replace(plain, output=index))
                self.run(replace(strided, output=index))

    def run_with_each_input_frozen(self, plain: Trial) -> None:
        judged = [one.name for one in plain.operator.inputs if one.judged]
        if len(judged) + len(plain.operator.parameters) > 1:
            for name in judged:
                self.run(replace(plain, condition=f"when {name} needs no gradient", frozen=name))

    def run_with_strided_inputs(self, plain: Trial) -> None:
        inputs = [one for one in plain.operator.inputs if is_plain(one.tensor)]
        for layout, strides_for in (("transposed", column_major), ("sliced", _sliced)):
            strides = {
                one.name: strides_for(one.tensor.shape)
                for one in inputs
                if one.tensor.numel() > 1 and strides_for(one.tensor.shape) != one.tensor.stride()
            }
            if not strides or self._takes(plain, layout, strides):
                continue
            for name, stride in strides.items():
                if len(strides) == 1 or not self._takes(plain, layout, {name: stride}):
                    self.report.coverage.notes.append(f"fn does not take a {layout} {name}")

    def run(self, trial: Trial) -> None:
        try:
            report = examine_loss(trial.loss(), self._acceptance, _SCOPE, trial, self._budget)
        except Exception as error:
            if trial.condition:
                error.add_note(f"gradaudit: this happens only {trial.condition}")
            raise
        is_whole_call = trial.output is None and not (trial.strided_gradient or trial.second_order)
        if self._reference is not None and is_whole_call:
            compare_with_reference(trial, self._reference, self._acceptance, report)
        if not self.report.coverage.scope:
            self.report.coverage = report.coverage
        notes = self.report.coverage.notes
        notes += [note for note in report.coverage.notes if note not in notes]
        self.report.unchecked += [i for i in report.unchecked if i not in self.report.unchecked]
        for finding in report.findings:
            if finding.rule != "silent-term":  # the terms are ours
                self._add(finding, trial)
        self.report.findings.sort(key=lambda finding: list(Severity).index(finding.severity))

    def _takes(self, plain: Trial, layout: str, strides: dict[str, Strides]) -> bool:
        """Run a trial with these strides, unless ``fn`` refuses them with an exception."""
        verb = "is" if len(strides) == 1 else "are"
        condition = f"when {' and '.join(strides)} {verb} {layout}"
        try:
            self.run(replace(plain, condition=condition, strides=strides))
        except NotFiniteError as error:  # it took them, and read the wrong memory
            self.report.unchecked.append(f"the call {condition}: {error}")
        except UsageError:
            raise
        except Exception:
            return False
        return True

    def _add(self, finding: Finding, trial: Trial) -> None:
        """A fault is reported once, with the conditions that it needs, if it needs any."""
        finding.term = None
        twin = next((known for known in self.report.findings if _same_fault(known, finding)), None)
        if twin is None:
            twin = finding
            finding.condition = trial.condition
            self.report.findings.append(finding)
        elif twin.condition and trial.condition not in twin.condition:
            twin.condition += f", or {trial.condition}"
        twin.regions = finding.regions | twin.regions
        twin.parameters = list(dict.fromkeys(twin.parameters + finding.parameters))
        if trial.output is not None and trial.output_names[trial.output] not in twin.outputs:
            twin.outputs.append(trial.output_names[trial.output])


def _same_fault(first: Finding, second: Finding) -> bool:
    def key(finding: Finding) -> tuple[object, ...]:
        return finding.rule, finding.location, finding.severity, finding.label

    return key(first) == key(second)


def _sliced(shape: Sequence[int]) -> Strides:
    """The strides of the left half of a wider tensor, or of every other element of a vector."""
    if len(shape) < 2:
        return (2,) * len(shape)
    wider = (*shape[:-1], 2 * shape[-1])
    return column_major(wider[::-1])[::-1]


def _require_valid(inputs: object, reference: object, overwrites: object, order: object) -> None:
    if not isinstance(inputs, tuple):
        raise UsageError(
            f"inputs must be a tuple of fn's arguments, not {type(inputs).__name__}; "
            "write (x,) for a single one"
        )
    if reference is not None and not callable(reference):
        raise UsageError(
            f"reference must be a function or a module, not {type(reference).__name__}"
        )
    if isinstance(order, bool) or order not in (1, 2):
        raise UsageError(f"order must be 1 or 2, not {order!r}")
    if isinstance(overwrites, str) or not isinstance(overwrites, Collection):
        raise UsageError(f"overwrites must be a tuple or a list; write ({overwrites!r},)")
    for item in overwrites:
        is_position = type(item) is int and 0 <= item < len(inputs)
        if not is_position and not (isinstance(item, str) and item == GRAD_OUTPUT):
            raise UsageError(
                f'overwrites takes "{GRAD_OUTPUT}" and positions of inputs from 0 to '
                f"{len(inputs) - 1}, not {item!r}"
            )
