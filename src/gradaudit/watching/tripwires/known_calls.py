"""What autograd's graph does not show of a step: the calls of its loss head, and its hooks."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import partial

from gradaudit.live.calls.noted_call import Forward, NotedCall
from gradaudit.live.gradient_hooks import HookRun
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import NO_GRADIENT, Graph
from gradaudit.watching.tripwires.node_kinds import Weight
from gradaudit.watching.tripwires.shape import Shape
from gradaudit.watching.tripwires.trips import Trip

_MOST_KINDS = 100_000


class KnownCalls:
    """The kinds of call and of hook that audits have seen, and those that they have passed."""

    def __init__(self) -> None:
        self.cleared: set[Hashable] = set()
        self._audited: set[Hashable] = set()
        self._interiors: set[int] = set()

    def learn(self, kinds: Collection[Hashable], is_cleared: bool) -> None:
        if len(self._audited) > _MOST_KINDS:
            self.cleared, self._audited = set(), set()
        self._audited.update(kinds)
        if is_cleared:
            self.cleared.update(kinds)

    def learn_interiors(self, forward: Forward, graph: Graph, shape: Shape) -> None:
        if len(self._interiors) < _MOST_KINDS:
            self._interiors.update(_interiors_of(forward, graph, shape))

    def knows_interiors(self, forward: Forward, graph: Graph, shape: Shape) -> bool:
        """Return whether an audit has seen the inside of each model call, just as it is here."""
        return self._interiors.issuperset(_interiors_of(forward, graph, shape))

    def trips(
        self, calls: Mapping[Hashable, NotedCall], hooks: Collection[HookRun], is_suspect: bool
    ) -> Iterator[Trip]:
        if new := {kind: call for kind, call in calls.items() if kind not in self.cleared}:
            # What stays in autograd's graph has the graph's own tripwire.
            outside = [call for call in new.values() if not call.in_graph]
            where = (outside or [*new.values()])[0].origin.at_line()
            description = f"the loss has a new part{where}, and that was never audited"
            yield self._trip(frozenset(new), description, bool(outside) or is_suspect)
        for run in hooks:
            if run not in self.cleared:
                description = "a new hook may change a gradient, and was never audited"
                yield self._trip(frozenset([run]), description, run.changes_gradient)

    def _trip(self, kinds: frozenset[Hashable], description: str, needs_audit: bool) -> Trip:
        was_audited, was_cleared = partial(self._has, kinds, False), partial(self._has, kinds, True)
        return Trip(kinds, description, was_audited, was_cleared, needs_audit, needs_audit)

    def _has(self, kinds: frozenset[Hashable], is_cleared: bool) -> bool:
        return kinds <= (self.cleared if is_cleared else self._audited)


def _interiors_of(forward: Forward, graph: Graph, shape: Shape) -> Iterator[int]:
    """Yield a digest of the nodes that each opaque call has made."""
    spans = [call.nodes for call in forward.calls if call.nodes is not None and call.in_graph]
    owners = {number: span for span in spans for number in span}
    owner_of = [owners.get(private.node_sequence(node)) for node in graph.nodes]
    edges: dict[range, Counter[Hashable]] = {span: Counter() for span in spans}

    def kind_of(source: int, span: range) -> Hashable:
        if source == NO_GRADIENT:
            return None
        is_inside = owner_of[source] == span or isinstance(shape.kinds[source], Weight)
        return shape.kinds[source] if is_inside else "an input"

    for place, span in enumerate(owner_of):
        if span is not None and shape.computes(place):
            edges[span][shape.kinds[place], *(kind_of(s, span) for s in shape.sources[place])] += 1
    return (hash(frozenset(own.items())) for own in edges.values())
