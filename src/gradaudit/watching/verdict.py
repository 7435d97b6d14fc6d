"""The verdict on one step, and what a guard decides from it. Nothing here has any effect."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradaudit.report.finding import Finding
from gradaudit.watching.options import Action

MOST_REFUSED_IN_A_ROW = 20  # then the run is not training, and must not seem to


class StepVerdict(NamedTuple):
    """What is known against one step of one optimizer, whatever earlier steps have shown."""

    errors: tuple[Finding, ...] = ()
    doubts: tuple[str, ...] = ()  # why it could not be judged
    # Whether an error has been found since the last step, in a gradient that this one does not use.
    has_other_error: bool = False


@dataclass(frozen=True)
class Decision:
    kind: Literal["apply", "skip", "stop"]
    reason: str = ""
    is_for_an_error: bool = False  # else the step could not be judged
    rank: int | None = None  # on which the reason arose


APPLY = Decision("apply")


def decide(verdict: StepVerdict, action: Action | None, refused_in_a_row: int) -> Decision:
    """Decide whether a step may move the weights. Without an action, as in a watch, each may."""
    if action is None:
        return APPLY
    if verdict.errors:
        reason, is_for_an_error = f"{verdict.errors[0].rule}: {verdict.errors[0].message}", True
    elif verdict.has_other_error and action == "stop":
        reason, is_for_an_error = "an error was found since the last step", True
    elif verdict.doubts:
        reason, is_for_an_error = verdict.doubts[0], False
    else:
        return APPLY
    if is_for_an_error and action == "stop":
        return Decision("stop", reason, is_for_an_error)
    if refused_in_a_row + 1 >= MOST_REFUSED_IN_A_ROW:
        reason = f"{refused_in_a_row + 1} steps in a row were held back; {reason}"
        return Decision("stop", reason, is_for_an_error)
    return Decision("skip", reason, is_for_an_error)


def decide_afterwards(verdict: StepVerdict, action: Action | None) -> Decision:
    """Decide whether the run may go on, once it is too late to hold anything back."""
    is_fatal = verdict.errors or (verdict.has_other_error and action == "stop")
    return Decision("stop", is_for_an_error=True) if action is not None and is_fatal else APPLY
