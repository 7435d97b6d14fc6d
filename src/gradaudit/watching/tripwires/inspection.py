"""What the tripwires know of one backward, from before it runs until after its audit."""

from dataclasses import dataclass, field

from torch import Tensor

from gradaudit.watching.tripwires.graph import Graph
from gradaudit.watching.tripwires.outline import Outline
from gradaudit.watching.tripwires.recorded_terms import RecordedTerms
from gradaudit.watching.tripwires.shape import GraphTerm, Shape
from gradaudit.watching.tripwires.taps import ALWAYS, NEVER, Tap
from gradaudit.watching.tripwires.wires import Wire


@dataclass(eq=False)
class Inspection:
    graph: Graph
    shape: Shape
    whole: Outline
    scale: Tensor | None  # that a gradient scaler gave the loss
    inner: list[Outline] = field(default_factory=list)  # as of a reentrant checkpoint
    wires: dict[GraphTerm, Wire] = field(default_factory=dict)
    taps: dict[GraphTerm, Tap] = field(default_factory=dict)
    new_terms: list[GraphTerm] = field(default_factory=list)  # cut for want of an audit
    # On a recorded step:
    recorded: RecordedTerms | None = None
    honest_awake: list[GraphTerm] = field(default_factory=list)
    dormant: set[GraphTerm] = field(default_factory=set)
    audited_early: bool = False

    @property
    def faulty_terms(self) -> list[GraphTerm]:
        return [term for term, wire in self.wires.items() if wire.is_cut]

    @property
    def kept_terms(self) -> list[GraphTerm]:
        return [term for term in self.shape.terms if not self.is_cut(term)]

    def is_cut(self, term: GraphTerm) -> bool:
        return term in self.taps and self.taps[term].cuts_above == ALWAYS

    def tap(self, term: GraphTerm, cuts_above: float = NEVER) -> None:
        self.taps[term] = Tap(term, self.scale, cuts_above)
