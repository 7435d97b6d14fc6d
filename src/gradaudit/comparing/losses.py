"""Compares two losses at the same weights."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from torch import Tensor, nn

from gradaudit.auditing.audit_loss import entry_point
from gradaudit.auditing.generators import generators_within_reach
from gradaudit.auditing.inputs import Parameters, trainable
from gradaudit.auditing.progress import show_progress
from gradaudit.auditing.saved_state import SavedState
from gradaudit.comparing.gaps import are_same_weights
from gradaudit.comparing.loss_side import LossSide
from gradaudit.comparing.measurement import gaps_between, measure_noise
from gradaudit.comparing.names import partners
from gradaudit.comparing.sample import Key, Quantity
from gradaudit.comparing.verdict import judge, mark_unpaired
from gradaudit.numerics.tensors import dense, is_plain
from gradaudit.report.acceptance import Acceptance, AcceptEntries
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import is_out_of_memory
from gradaudit.report.report import Coverage, InconsistentGradientError, Report, Verdict
from gradaudit.report.sizes import parse_size
from gradaudit.report.unchecked import UncheckedError, item_for_failure
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.record.recording import RecordingError
from gradaudit.torch_api import distributed, private

LossAndParameters = tuple[Callable[[], object], Parameters]

_MOST_ROUNDS = 6  # of other rounding; each calls both sides once
_ROUNDS_ON_RANKS = 4


class _Given(NamedTuple):
    loss_fn: Callable[[], object]
    parameters: dict[str, Tensor]
    frozen: dict[str, Tensor]
    modules: list[nn.Module]


@entry_point()
def compare(
    reference: LossAndParameters,
    candidate: LossAndParameters,
    *,
    accept: AcceptEntries = None,
    max_memory: int | str | None = None,
) -> Report:
    """Check that two losses have the same value and the same gradients, up to their rounding.

    Each side is ``(loss_fn, params)``, as for ``audit``. They may share one model. Parameters pair
    by name, and partners must hold the same weights. Each loss is called several times, and must
    use the same batch. Weights, buffers, ``.grad`` and random state are left as they were.
    """
    theirs, ours = _given(reference, "reference"), _given(candidate, "candidate")
    acceptance, budget = Acceptance(accept), MemoryBudget(parse_size(max_memory))
    names = partners([*theirs.parameters, *theirs.frozen], [*ours.parameters, *ours.frozen])
    _require_same_weights(theirs.parameters | theirs.frozen, ours.parameters | ours.frozen, names)
    renamed = {names[name]: weight for name, weight in ours.parameters.items() if name in names}
    paired = [name for name in theirs.parameters if name in renamed]
    weights = sum(theirs.parameters[name].numel() for name in paired)
    report = Report(coverage=Coverage("two losses at this point and batch", len(paired), weights))
    mark_unpaired(
        [name for name in theirs.parameters if name not in renamed],
        [name for name in ours.parameters if names.get(name) not in theirs.parameters],
        report,
    )
    sides = [
        given._replace(parameters={name: own[name] for name in paired})
        for given, own in ((theirs, theirs.parameters), (ours, renamed))
    ]
    try:
        _compare_losses(sides, acceptance, budget, report)
    except Exception as error:
        if not (is_out_of_memory(error) or isinstance(error, UncheckedError | RecordingError)):
            raise
        report.unchecked.append(item_for_failure("the comparison", error))
    budget.give_way()
    acceptance.note_unmatched(report)
    return report


def assert_same(
    reference: LossAndParameters,
    candidate: LossAndParameters,
    *,
    accept: AcceptEntries = None,
    max_memory: int | str | None = None,
) -> Report:
    """Compare two losses, and raise an ``AssertionError`` unless the verdict is consistent."""
    __tracebackhide__ = True
    report = compare(reference, candidate, accept=accept, max_memory=max_memory)
    if report.verdict is not Verdict.CONSISTENT:
        raise InconsistentGradientError(report)
    return report


def _given(side: LossAndParameters, role: str) -> _Given:
    if not (isinstance(side, tuple | list) and len(side) == 2 and callable(side[0])):
        raise UsageError(
            f"the {role} must be a function that computes the loss, with its parameters; "
            "write compare((lambda: ..., model), (lambda: ..., model))"
        )
    loss_fn, params = side
    parameters, modules = trainable(params)
    named = params.named_parameters() if isinstance(params, nn.Module) else ()
    frozen: dict[str, Tensor] = {name: weight for name, weight in named if not weight.requires_grad}
    return _Given(loss_fn, parameters, frozen, modules)


def _require_same_weights(
    theirs: dict[str, Tensor], ours: dict[str, Tensor], names: dict[str, str]
) -> None:
    for own_name, name in names.items():
        pair = theirs[name], ours[own_name]
        is_comparable = all(
            t.requires_grad or (is_plain(t) and t.is_floating_point()) for t in pair
        )
        if pair[0] is pair[1] or not is_comparable:  # a frozen one may be quantised on purpose
            continue
        with private.unobserved():
            are_same = are_same_weights(*(dense(distributed.whole_tensor(t)) for t in pair))
        if not are_same:
            raise UsageError(
                f"the reference and the candidate hold different weights in {name}; share one "
                "model, or call candidate.load_state_dict(reference.state_dict()) first"
            )


def _compare_losses(
    given: list[_Given], acceptance: Acceptance, budget: MemoryBudget, report: Report
) -> None:
    modules = [module for side in given for module in side.modules]
    tensors = {id(weight): weight for side in given for weight in side.parameters.values()}
    generators = generators_within_reach(*(side.loss_fn for side in given), *modules)
    state = SavedState({str(k): t for k, t in tensors.items()}, modules, generators, budget)
    with ExitStack() as stack:
        stack.callback(state.release)
        reference, candidate = (
            LossSide(side.loss_fn, side.parameters, side.modules, state, budget) for side in given
        )
        stack.callback(reference.release)
        stack.callback(candidate.release)
        show_progress("calling both losses")
        keys = [Key(Quantity.LOSS)]
        keys += [Key(Quantity.GRADIENT, None, name) for name in given[0].parameters]
        measurement = gaps_between(reference, candidate, keys)
        is_on_ranks = distributed.world_size() > 1
        measure_noise(measurement, _ROUNDS_ON_RANKS if is_on_ranks else _MOST_ROUNDS, is_on_ranks)
        with private.analysing():
            judge(measurement, acceptance, report)
        gradients = measurement.totals(Quantity.GRADIENT, None)
        if keys[1:] and not (gradients.size or gradients.error):
            report.unchecked.append("the gradients: they are zero on both sides")
