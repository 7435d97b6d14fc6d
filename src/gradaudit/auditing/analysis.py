"""What the checks share: the tape, and what follows from it alone, each worked out once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Size, Tensor

from gradaudit.auditing.call_budget import CallBudget
from gradaudit.auditing.function_review import FunctionReview, Method
from gradaudit.auditing.kernels import Kernels, why_not_called_again
from gradaudit.auditing.loss import Loss
from gradaudit.auditing.operator_trial import Trial
from gradaudit.auditing.rederive import Rederivation, rederive
from gradaudit.auditing.terms import Term, split
from gradaudit.numerics import thresholds
from gradaudit.numerics.noise import Difference, is_significant
from gradaudit.numerics.reductions import norm_on_device
from gradaudit.report.unchecked import Unchecked
from gradaudit.tape.flags import Inquiries, Inquiry
from gradaudit.tape.graph import (
    FunctionCall,
    Kind,
    Op,
    Tape,
    Value,
    Visibility,
    differentiating_call,
    lies_within,
)
from gradaudit.tape.operators import traits_of
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.moved_products import MovedProducts
from gradaudit.tape.replay.backward import BackwardPass, grad_sources, up_to_observed_grads
from gradaudit.tape.replay.forward import ReplayError
from gradaudit.tape.replay.jitter import points
from gradaudit.tape.replay.point import AsRecorded, Point


@dataclass
class Disputes:
    """Values, outside custom Functions, whose observed gradient is not the re-derived one."""

    wrong: dict[Value, Difference] = field(default_factory=dict)  # by more than rounding
    from_precision: list[Value] = field(default_factory=list)  # right in the recorded dtype


@dataclass
class Analysis:
    """``loss`` lets a check call the user's code again. A watch may call only its ``kernels``.

    Nothing here depends on which check asks first, so the checks may run in any order.
    """

    tape: Tape
    loss: Loss | None = None
    trial: Trial | None = None  # if the loss is one that we made of an operator
    unchecked: Unchecked = field(default_factory=Unchecked)
    budget: CallBudget = field(default_factory=CallBudget)
    kernels: Kernels = field(default_factory=Kernels)
    looks_ahead: bool = False  # also report what would be a phantom if it had a gradient
    before_backward: bool = False  # then only a Function that was given gradients is judged
    # Whether a stop-gradient is deliberate. The gradient that it shapes is then taken at its word.
    is_accepted_break: Callable[[Op], bool] = lambda op: False
    # If the tape is only a part of a loss: for each of its inputs, the weights behind that.
    stand_ins: Mapping[str, Mapping[str, Size]] = field(default_factory=dict)
    # The shake leaves them for the second call of the loss, which they only make quicker.
    moved_products: MovedProducts = field(default_factory=MovedProducts)

    @cached_property
    def rederivation(self) -> Rederivation:
        return rederive(self.tape)

    @cached_property
    def terms(self) -> list[Term]:
        return split(self.tape)

    @cached_property
    def function_reviews(self) -> dict[FunctionCall, FunctionReview]:
        """For each custom Function: where it is disputed, and how that can be settled."""
        rederivation, reviews = self.rederivation, {}
        for call in self.tape.function_calls:
            if self.before_backward and not any(value.grad_observed for value in call.inputs):
                continue
            with self.unchecked.guard(gradient_through(call.name, call.origin)):
                reviews[call] = FunctionReview(call, rederivation, self._may_call_again(call))
        return reviews

    @cached_property
    def black_boxes(self) -> set[FunctionCall]:
        """The Functions whose derivative the tape does not give."""
        reviews = self.function_reviews
        return {
            call
            for call in self.tape.function_calls
            if call not in reviews or reviews[call].method is not Method.REDERIVE
        }

    @cached_property
    def disputes(self) -> Disputes:
        suspects = [
            value
            for value in self.rederivation.suspects
            if value.op is None or value.op.kind is not Kind.ENTER
        ]
        disputes = Disputes()
        inquiries = Inquiries(self.tape.store.budget.most_elements_in_doubt())
        for value in suspects:
            inquiries.start(self._classify(value, disputes))
        inquiries.finish()
        return disputes

    @cached_property
    def diverging(self) -> set[Value]:
        """The values past which only the observed gradient can be trusted."""
        values = {value for value in self.rederivation.unknown if value.grad_observed}
        for call in self.tape.function_calls:
            if call in self.black_boxes or self.function_reviews[call].disputed:
                values.update(call.inputs)
        values.update(value for value in self.disputes.wrong if not self.feeds_black_box(value))
        return values

    def feeds_black_box(self, value: Value) -> bool:
        """Whether a black box uses this value other than as one of its inputs."""
        ops = up_to_observed_grads(grad_sources(value))
        users = [differentiating_call(op) for op in ops if op.kind is not Kind.ENTER]
        return not self.black_boxes.isdisjoint(users)

    def backward_pass(
        self, point: Point, seeds: Mapping[Value, Tensor] | None = None, **options: Any
    ) -> BackwardPass:
        """A pass that says so if it loses gradient at an operation that it cannot replay."""
        return BackwardPass(point, seeds, on_failure=self.mark_not_replayable, **options)

    def pass_from_loss(self, seeds: Mapping[Value, Tensor] | None = None) -> BackwardPass:
        """Return a pass for the loss's derivative, which stops only at accepted breaks.

        The derivative of a policy ratio is zero, which would hide every phantom before it.
        """
        anchored = self.diverging.__contains__
        return self.backward_pass(Point(), seeds, anchored=anchored, stops=self.is_accepted_break)

    def mark_not_replayable(self, op: Op, error: ReplayError) -> None:
        if not lies_within(op, self.black_boxes):  # those are measured whole
            what = gradient_through(op.traits.name, op.origin)
            self.unchecked.mark(f"{what}: it cannot be run again ({error})")

    def _may_call_again(self, call: FunctionCall) -> bool:
        if self.loss is not None or call.visibility is Visibility.RECORDED:
            return self.loss is not None
        return why_not_called_again(call, self.tape) is None

    def _classify(self, value: Value, disputes: Disputes) -> Inquiry[None]:
        residual = partial(self.rederivation.residual, value)

        def at_each_point() -> list[Tensor]:
            """Compute the residuals anew, since they are too large to keep for every suspect."""
            return [residual(point) for point in points()]

        try:
            explained = thresholds.EXPLAINED_SHARE * norm_on_device(residual(Point()))
            if (yield norm_on_device(residual(AsRecorded())) <= explained):
                disputes.from_precision.append(value)
            elif (yield is_significant(at_each_point())):
                difference = Difference.judge(at_each_point())
                if difference.significant is not None:  # a device need not repeat itself
                    disputes.wrong[value] = difference
        except Exception as error:
            self.unchecked.mark_failure(gradient_of(value), error)


def gradient_through(name: str, origin: Origin | None) -> str:
    """The subject of an unchecked item."""
    return f"the gradient through {name}{origin.at_line() if origin else ''}"


def gradient_of(value: Value) -> str:
    if value.name is not None or value.op is None:
        return f"the gradient of {value.name or 'a tensor'}"
    return gradient_through(traits_of(value.op.func).name, value.op.origin)
