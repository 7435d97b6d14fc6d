"""What each rank says of a step, and what it is told in return. Neither grows with the ranks."""

from collections.abc import Iterable
from enum import Enum, auto

import msgspec
import numpy as np
from numpy.typing import ArrayLike

Sketch = bytes  # of float32 numbers


class ParameterEntry(msgspec.Struct, array_like=True):
    """One parameter on one rank. Sketches are of this rank's part."""

    name: str
    first_weight: Sketch
    weight: Sketch
    final: Sketch | None  # the gradient at the step, if this rank steps it
    whole: int  # the same for the ranks whose parts of that add up to one tensor
    whole_weight: int
    began_constant: bool  # as zeros or ones, which shards and replicas alike do
    declared: int | None = None  # the same for the ranks that DDP or DTensor keeps alike
    is_private: bool = False  # DDP was told to leave it to each rank
    has_own_rule: bool = False  # its optimizer is not one of torch's plain ones
    region: int | None = None  # the same for weights with no collective between them
    # From backward to the step:
    delivered: Sketch | None = None  # by this rank's own backward calls
    gross: float = 0.0  # the sum of the norms of what they delivered
    rounding: float = 0.0  # of the coarsest dtype on the way
    underflow: float = 0.0  # the norm of what that dtype may have lost at the bottom of its range
    after: Sketch | None = None  # the gradient when the last of them returned
    whole_after: int = 0
    is_edited: bool = False
    is_cut: bool = False  # by value clipping
    clipped_by: float = 1.0  # torch's clipping
    rescaled_by: float = 1.0  # by hand, together with all other gradients of this rank
    # Of the audited backward calls alone:
    audited: Sketch | None = None
    true: Sketch | None = None  # the derivative of the sum of all ranks' losses
    noise: float = 0.0
    is_scaled: bool = False  # backward multiplied its gradient by a factor, for the job to judge


class Message(msgspec.Struct, array_like=True):
    """One end of a send or of a collective, as an audit saw it."""

    group: int
    tag: int | str
    peer: int | None  # None if it may be any member of the group
    where: str  # its line, as words for a sentence
    is_sent: bool
    has_weights: bool = False  # it is sent, and depends on this rank's weights
    made_from: list[int] = []  # it is sent, and depends on the received ones at these positions
    is_used: bool = False  # it is received, and reaches this rank's loss

    @property
    def is_collective(self) -> bool:
        return isinstance(self.tag, str)


class Statement(msgspec.Struct, array_like=True):
    entries: list[ParameterEntry]
    is_followed: bool = True  # else ``delivered`` is not all that went into the gradients
    loss_scale: float = 1.0  # that a scaler has removed
    is_rescaled: bool = False  # ``after`` is already clipped and unscaled, by an unknown factor
    groups: list[int] = []  # that collectives within its loss have been seen to use
    is_model_parallel: bool = False
    has_lossy_hook: bool = False
    audited: list[int] = []  # which of the step's backward calls
    crosses: bool = False  # ``true`` was derived, and not taken to be ``audited``
    loss: float = 0.0
    multipliers: list[float] = []  # the constants by which the loss was last multiplied
    means: dict[str, list[tuple[float, float]]] = {}  # each term's counts and shares
    messages: list[Message] = []  # of the latest step that this rank audited
    is_audited: bool = False  # that step is this one


class ProblemKind(Enum):
    APART = auto()  # replicas step with different gradients
    OTHER_WEIGHTS = auto()  # replicas do not hold the same weights
    EDITED = auto()
    NOT_THE_SUM = auto()  # of what the ranks' backward calls delivered
    CLIPPED_APART = auto()
    CLIPPED_BEFORE_SUM = auto()
    NOT_THE_DERIVATIVE = auto()  # of the job's loss
    UNEVEN_MEAN = auto()
    SAME_GRADIENT = auto()  # from each of the ranks that should have their own data


class Problem(msgspec.Struct, array_like=True):
    kind: ProblemKind
    names: list[str]
    evidence: str = ""
    term: str = ""
    right_ratio: float = 1.0  # of a gradient to ``true``, where nothing is wrong


class Answer(msgspec.Struct, array_like=True):
    is_compared: bool = True
    problems: list[Problem] = []
    shards: list[str] = []  # the parameters of which ranks hold different parts
    unchecked: list[str] = []
    stepped_elsewhere: list[str] = []  # by the rank that owns their optimizer state


def packed(sketch: ArrayLike) -> Sketch:
    return np.asarray(sketch, dtype=np.float32).tobytes()


def group_id(members: Iterable[int]) -> int:
    return hash(tuple(sorted(members)))  # of integers, so the same in every process
