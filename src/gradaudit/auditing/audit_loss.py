"""The audit of a loss at one point."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.call_budget import CallBudget
from gradaudit.auditing.compiled.in_a_loss import check_compiled_code
from gradaudit.auditing.examination import examine
from gradaudit.auditing.inputs import Parameters, trainable
from gradaudit.auditing.loss import Loss
from gradaudit.auditing.operator_trial import Trial
from gradaudit.auditing.progress import progress_on_terminal, show_progress
from gradaudit.auditing.running_watches import unwatched
from gradaudit.numerics.affected_weights import whole_tensors
from gradaudit.report.acceptance import Acceptance, AcceptEntries
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import is_out_of_memory, logger
from gradaudit.report.finding import Severity
from gradaudit.report.report import Coverage, InconsistentGradientError, Report, Verdict
from gradaudit.report.sizes import parse_size
from gradaudit.report.trust import TrustedModules
from gradaudit.report.unchecked import Unchecked, UncheckedError
from gradaudit.tape.graph import Tape
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.memory.heap import reuse_freed_pages, without_holes_in_addresses
from gradaudit.tape.record.garbage_collection import young_collections_only
from gradaudit.tape.record.recording import RecordingError
from gradaudit.torch_api import private
from gradaudit.torch_api.interrupts import interrupts_deferred


@contextmanager
def entry_point() -> Iterator[None]:
    """What surrounds every audit that a user asks for."""
    with interrupts_deferred(), unwatched(), progress_on_terminal():
        yield


@entry_point()
def audit(
    loss_fn: Callable[[], object],
    params: Parameters,
    *,
    accept: AcceptEntries = None,
    trust: TrustedModules = None,
    max_memory: int | str | None = None,
) -> Report:
    """Check that the gradient of a loss is the derivative of its value, here and now.

    ``loss_fn()`` returns a scalar tensor, or a mapping of named scalar terms that add up to the
    loss; a mapping with a ``"loss"`` key is judged on that key alone. It is called several times
    and must use the same batch. ``params`` is a module, a mapping of names to tensors or an
    iterable of tensors. Weights, buffers, ``.grad`` and random state are left as they were.
    ``trust`` names the modules whose ``intended`` marks count; by default all do. What does not
    fit in ``max_memory``, a size such as ``"4GB"``, goes to a temporary file.
    """
    if not callable(loss_fn):
        raise UsageError(
            f"loss_fn must be a function that computes the loss, not {type(loss_fn).__name__}; "
            "write audit(lambda: ..., params)"
        )
    acceptance = Acceptance(accept, trust)
    budget = MemoryBudget(parse_size(max_memory))
    loss = Loss(loss_fn, *trainable(params), budget)
    report = examine_loss(loss, acceptance, "this point and batch")
    budget.give_way()
    _warn_of_unused(report, loss, acceptance)
    acceptance.note_unmatched(report)
    return report


def assert_consistent(
    loss_fn: Callable[[], object],
    params: Parameters,
    *,
    accept: AcceptEntries = None,
    trust: TrustedModules = None,
    max_memory: int | str | None = None,
) -> Report:
    """Audit a loss, and raise an ``AssertionError`` unless the verdict is consistent."""
    __tracebackhide__ = True
    report = audit(loss_fn, params, accept=accept, trust=trust, max_memory=max_memory)
    if report.verdict is not Verdict.CONSISTENT:
        raise InconsistentGradientError(report)
    return report


@young_collections_only()
@without_holes_in_addresses()
def examine_loss(
    loss: Loss,
    acceptance: Acceptance,
    scope: str,
    trial: Trial | None = None,
    budget: CallBudget | None = None,
) -> Report:
    weights = sum(tensor.numel() for tensor in loss.parameters.values())
    report = Report(coverage=Coverage(scope, len(loss.parameters), weights))
    report.coverage.on_operator = trial is not None
    unchecked = Unchecked()
    try:
        tape = _record(loss, unchecked)
        if tape is not None:
            with private.analysing():
                analysis = Analysis(tape, loss, trial, unchecked, budget or CallBudget())
                report.findings = examine(analysis, acceptance).findings
                with unchecked.guard("compiled code"):
                    check_compiled_code(loss, tape, acceptance, report, trial)
    finally:
        loss.release()
    order = {name: position for position, name in enumerate(loss.parameters)}
    for finding in report.findings:
        finding.parameters.sort(key=lambda name: order.get(name, len(order)))
    report.findings.sort(key=lambda finding: list(Severity).index(finding.severity))
    report.unchecked = list(unchecked.items)
    return report


def _record(loss: Loss, unchecked: Unchecked) -> Tape | None:
    """An exception of the user's own code is passed on, unless the tape may have caused it."""
    show_progress("recording the loss")
    try:
        reuse_freed_pages()
        tape = loss.record()
        tape.store.budget.require_room_to_work()
        return tape
    except Exception as error:
        if isinstance(error, UncheckedError):
            unchecked.mark(str(error))
        elif is_out_of_memory(error):
            unchecked.mark_failure("everything", error)
        elif isinstance(error, RecordingError):
            logger.debug("could not record the loss", exc_info=error)
            unchecked.mark(f"everything: gradaudit could not record this loss ({error})")
        else:
            raise
    return None


def _warn_of_unused(report: Report, loss: Loss, acceptance: Acceptance) -> None:
    blamed = {name for finding in report.findings for name in finding.parameters}
    groups: dict[str | None, list[str]] = {}
    for name in loss.without_gradient:
        if name not in blamed:
            groups.setdefault(acceptance.reason("never-trained", (), [name]), []).append(name)
    for reason, names in groups.items():
        affected = whole_tensors({name: loss.parameters[name] for name in names})
        severity = Severity.INTENDED if reason else Severity.WARNING
        finding = affected.finding(
            "never-trained", severity, "this loss sends no gradient to {weights}"
        )
        finding.reason = reason
        report.findings.append(finding)
    if len(loss.without_gradient) == len(loss.parameters) and not blamed and not report.unchecked:
        report.unchecked.append("everything: the loss does not use any of the given parameters")
