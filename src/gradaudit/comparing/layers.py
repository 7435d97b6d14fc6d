"""Finds the first module at which the two sides part, from the excerpts of their calls."""

from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor

from gradaudit.auditing.compiled.rounding import MARGIN
from gradaudit.comparing.gaps import Gap, Gaps
from gradaudit.comparing.measurement import Measurement
from gradaudit.comparing.sample import MAIN_INPUT, ModuleCall, Role, Sample, Step
from gradaudit.numerics.noise import jitter_amplitude

CallKey = tuple[str, int]  # a module's name, and which of its calls
Slot = tuple[CallKey, Role, str]

_MOST_MAGNIFICATION = 4.0  # of a wrong scale by one module: a gated one doubles it
_GRADIENT_OF = {Role.INPUT: Role.INPUT_GRADIENT, Role.OUTPUT: Role.OUTPUT_GRADIENT}


class Stage(Enum):
    INPUT = auto()  # of an outermost module, so the cause lies outside all modules
    FORWARD = auto()
    BACKWARD = auto()


class Parting(NamedTuple):
    stage: Stage
    call: ModuleCall  # the candidate's
    gap: Gap | None  # None if only the gradient of its own weights differs
    other_arguments: list[str]  # those that carry no gradient, as a mask, and are not the same


class Layers:
    """The gaps of all module calls that both sides make, as often and on the same shapes."""

    def __init__(self, measurement: Measurement, step: Step) -> None:
        theirs, ours = (_by_key(side.traced, step) for side in measurement.sides)
        self._theirs = theirs
        self._largest_rounding = jitter_amplitude(measurement.rounding)
        self._calls = {key: call for key, call in ours.items() if _is_paired(key, theirs, ours)}
        self._counted: dict[Slot, Tensor | None] = {}  # with a mask of the elements that count
        for key, call in self._calls.items():
            self._choose_elements(key, theirs[key], call)
        self._gaps = Gaps(self._values(theirs), self._values(ours), self._counted)
        self._by_role: dict[tuple[CallKey, Role], dict[str, Gap]] = defaultdict(dict)
        for (key, role, label), gap in self._gaps.by_key.items():
            self._by_role[key, role][label] = gap
            if measurement.rounding and _is_continuous(self._calls[key], role, label):
                gap.allow_for(measurement.rounding)
        for number, calls in enumerate((theirs, ours)):
            plain = self._values(calls)
            for sample in measurement.jittered[number]:
                self._gaps.add_noise(number, plain, self._values(_by_key(sample, step)))

    def outputs(self) -> list[tuple[str, Gap]]:
        """Return the worst output of each module's first call, in the order of the forward."""
        firsts = ((key[0], self._worst(key, Role.OUTPUT)) for key in self._calls if not key[1])
        return [(name, gap) for name, gap in firsts if gap is not None]

    def first_in_forward(self) -> Parting | None:
        """Inner calls end first, so this is the innermost module that the difference arises in."""
        for key, call in self._calls.items():
            inputs = self._by_role[key, Role.INPUT]
            flowing = [gap for label, gap in inputs.items() if _flows(call, label)]
            if wrong := [gap for gap in flowing if gap.differs]:
                if call.is_outermost:
                    return Parting(Stage.INPUT, call, wrong[0], [])
            elif (gap := self._worst(key, Role.OUTPUT)) is not None and gap.differs:
                inherited = _scale(inputs.get(MAIN_INPUT))
                only_magnifies = inherited * _MOST_MAGNIFICATION >= gap.relative_error
                source = self._first_to_scale(inherited / _MOST_MAGNIFICATION, before=key)
                return source if source and only_magnifies else self._in_forward(key, gap)
        return self._first_to_scale(self._largest_rounding)

    def first_in_backward(self, wrong_weights: Iterable[str]) -> Parting | None:
        """Return the first module that gets the right gradient, and hands on a wrong one."""
        owners = {name.rpartition(".")[0] or "the model" for name in wrong_weights}
        for key, call in sorted(self._calls.items(), key=lambda pair: -pair[1].began):
            received = self._worst(key, Role.OUTPUT_GRADIENT)
            if received is None or received.differs:
                continue
            sent = self._worst(key, Role.INPUT_GRADIENT)
            if sent is not None and sent.differs:
                return Parting(Stage.BACKWARD, call, sent, [])
            if call.name in owners and not self._any_call_gets_a_wrong_gradient(call.name):
                return Parting(Stage.BACKWARD, call, None, [])
        return None

    def _first_to_scale(self, least: float, before: CallKey | None = None) -> Parting | None:
        """Return the first call whose whole output is off by a factor, and its input much less.

        In 16 bits such a factor can be too small to accuse by, and yet be the cause of the rest.
        """
        for key in takewhile(lambda other: other != before, self._calls):
            given, made = self._worst(key, Role.INPUT), self._worst(key, Role.OUTPUT)
            if made is None or abs(made.offset.along) <= MARGIN * made.joint_noise.along:
                continue
            if _scale(made) > max(least, 2 * _scale(given)):
                return self._in_forward(key, made)
        return None

    def _in_forward(self, key: CallKey, output: Gap) -> Parting:
        return Parting(Stage.FORWARD, self._calls[key], output, self._other_arguments(key))

    def _any_call_gets_a_wrong_gradient(self, name: str) -> bool:
        gaps = (self._worst(key, Role.OUTPUT_GRADIENT) for key in self._calls if key[0] == name)
        return any(gap is not None and gap.differs for gap in gaps)

    def _worst(self, key: CallKey, role: Role) -> Gap | None:
        gaps = self._by_role[key, role].values()
        return max(gaps, key=lambda gap: (gap.differs, gap.relative_error), default=None)

    def _other_arguments(self, key: CallKey) -> list[str]:
        gaps = self._by_role[key, Role.INPUT]
        labels = dict.fromkeys(
            label
            for call in (self._theirs[key], self._calls[key])
            for (role, label), excerpt in call.tensors.items()
            if role is Role.INPUT and label != MAIN_INPUT and not excerpt.requires_grad
        )
        return [label for label in labels if label not in gaps or gaps[label].differs]

    def _choose_elements(self, key: CallKey, theirs: ModuleCall, ours: ModuleCall) -> None:
        """Leave out what the loss does not depend on: kernels may put anything at padding."""
        for (role, label), excerpt in ours.tensors.items():
            other = theirs.tensors.get((role, label))
            if other is None or other.shape != excerpt.shape:
                continue
            slot = _GRADIENT_OF.get(role), label
            found = (call.tensors.get(slot) for call in (theirs, ours))  # type: ignore[arg-type]
            masks = [each.values != 0 for each in found if each and each.shape == excerpt.shape]
            if masks:
                self._counted[key, role, label] = masks[0] | masks[-1]
            elif not (role is Role.OUTPUT and excerpt.requires_grad and other.requires_grad):
                self._counted[key, role, label] = None

    def _values(self, calls: dict[CallKey, ModuleCall]) -> dict[Slot, Tensor]:
        values = {}
        for (key, role, label), mask in self._counted.items():
            excerpt = calls[key].tensors.get((role, label)) if key in calls else None
            if excerpt is not None and excerpt.shape == self._calls[key].tensors[role, label].shape:
                values[key, role, label] = excerpt.values if mask is None else excerpt.values[mask]
        return values


def _by_key(sample: Sample, step: Step) -> dict[CallKey, ModuleCall]:
    calls: dict[CallKey, ModuleCall] = {}
    counts: dict[str, int] = defaultdict(int)
    for call in sample.calls.get(step, ()):
        calls[call.name, counts[call.name]] = call
        counts[call.name] += 1
    return calls


def _is_paired(
    key: CallKey, theirs: dict[CallKey, ModuleCall], ours: dict[CallKey, ModuleCall]
) -> bool:
    if key not in theirs or _count(key[0], theirs) != _count(key[0], ours):
        return False
    inputs = [calls[key].tensors.get((Role.INPUT, MAIN_INPUT)) for calls in (theirs, ours)]
    return len({None if each is None else each.shape for each in inputs}) == 1


def _count(name: str, calls: dict[CallKey, ModuleCall]) -> int:
    return next(number for number in range(len(calls) + 1) if (name, number) not in calls)


def _scale(gap: Gap | None) -> float:
    """Return by what share the candidate's tensor is larger or smaller, as a whole."""
    return abs(gap.offset.along) / gap.size if gap is not None and gap.size else 0.0


def _flows(call: ModuleCall, label: str) -> bool:
    """Return whether an argument is data that the module works on, unlike a mask or a setting."""
    return label == MAIN_INPUT or call.tensors[Role.INPUT, label].requires_grad


def _is_continuous(call: ModuleCall, role: Role, label: str) -> bool:
    return call.tensors[role, label].values.is_floating_point()
