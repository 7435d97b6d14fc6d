"""What one run of one side has given: the values that the stages of a comparison hand on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from gradaudit.report.finding import Location
from gradaudit.report.scope import Scope
from gradaudit.tape.origin import Origin

Step = int | None  # None for a loss, which takes no step


class Quantity(StrEnum):
    LOSS = "loss"
    GRADIENT = "gradient"
    NORM = "norm before clipping"
    WEIGHT = "weight"  # as a step finds it
    UPDATE = "update"


class Key(NamedTuple):
    quantity: Quantity
    step: Step = None
    name: str = ""  # of the parameter, as the reference calls it
    replica: int = 0  # among the whole copies of it that a job's ranks hold


class Place:
    """A call stack that can be sent to another process. Its lines are looked up only on demand."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    @cached_property
    def locations(self) -> list[Location]:
        return self._origin.locations()

    @cached_property
    def scopes(self) -> set[Scope]:
        return {scope._replace(statement=None) for scope in self._origin.scopes()}

    def __getstate__(self) -> dict[str, Any]:
        return {"locations": self.locations, "scopes": self.scopes}


class Role(Enum):
    INPUT = auto()
    OUTPUT = auto()
    INPUT_GRADIENT = auto()  # only what this call sends there
    OUTPUT_GRADIENT = auto()


MAIN_INPUT = ""  # the label of a call's first tensor, whether it is passed by place or by name


class Excerpt(NamedTuple):
    """Evenly spaced elements of a tensor. Tensors of one shape give the same places."""

    shape: tuple[int, ...]
    values: Tensor
    requires_grad: bool = False


@dataclass(eq=False)
class ModuleCall:
    name: str
    place: Place
    is_outermost: bool
    began: int  # how many calls had begun before it
    tensors: dict[tuple[Role, str], Excerpt] = field(default_factory=dict)  # by role and label


class Draw(NamedTuple):
    """A use of a random generator. Two with equal signatures give the same numbers."""

    signature: tuple[object, ...]
    step: Step
    where: str
    makes_data: bool  # it comes before a step's forward, so it can only matter through the batch
    is_compiled: bool  # then the numbers are others when the code runs compiled


class Jitter(NamedTuple):
    """One way to round differently. Opposite signs move each result in opposite directions."""

    seed: int
    sign: int


@dataclass(eq=False)
class Sample:
    tensors: Mapping[Key, Tensor]
    calls: dict[Step, list[ModuleCall]] = field(default_factory=dict)  # in the order of their ends
    # For each rank, a checksum of each row that its models were given.
    examples: dict[Step, list[frozenset[int]]] = field(default_factory=dict)
    # The backward or the step of each parameter, and under no name the first of them.
    places: dict[Key, Place] = field(default_factory=dict)
    generators: dict[Step, dict[str, int]] = field(default_factory=dict)  # checksums of states
    has_compiled_code: bool = False
    # Only with a jitter:
    draws: list[Draw] = field(default_factory=list)
    rounding: float = 0.0  # of the coarsest arithmetic
    is_smooth: bool = False  # it is known to have no kink, such as a ReLU or a choice of experts

    def place_of(self, quantity: Quantity, step: Step, names: Sequence[str] = ()) -> Place | None:
        """Return the line for the first of these parameters that has one, or for the whole step."""
        places = (self.places.get(Key(quantity, step, name)) for name in (*names, ""))
        return next(filter(None, places), None)
