"""What one rank sent and received while a tape was recorded.

The tape shows a received tensor as a constant. These facts let the ranks work out together whether
it was one: the sender knows if it depends on weights, and the receiver if it reaches the loss.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor

from gradaudit.numerics.tensors import flat_tensors
from gradaudit.tape.collectives import Route, members_in
from gradaudit.tape.graph import Value
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.view import TapeView

_SENDS = ("c10d::send", "_c10d_functional::isend")
_RECEIVES = ("c10d::recv_", "c10d::recv_any_source_", "_c10d_functional::irecv")
_BATCH = "_c10d_functional::batch_p2p_ops"


@dataclass(eq=False)
class Transfer:
    """One send or receive, or one collective, which may be both."""

    route: Route
    origin: Origin
    serial: int  # as on an operation
    sent: list[Value] | None
    received: list[Value] | None  # empty if the tape has the collective as an operation


class Reading(NamedTuple):
    """Values that were read out of torch: as numbers, as an array, or by pickle."""

    values: list[Value]
    serial: int


@dataclass
class Traffic:
    events: list[Transfer | Reading] = field(default_factory=list)  # in order
    imported: set[Value] = field(default_factory=set)  # constants in a pickle's or NumPy's memory
    # The value that each write behind torch's back has replaced, perhaps only in part.
    overwritten: dict[Value, Value] = field(default_factory=dict)
    # They take part in the gradient out of the tape's sight: as its seed, or in compiled code.
    used_unrecorded: list[Value] = field(default_factory=list)

    @property
    def transfers(self) -> list[Transfer]:
        return [event for event in self.events if isinstance(event, Transfer)]

    def in_view(self, view: TapeView) -> "Traffic":
        """Return the same traffic, with the values of a view in place of the recorded ones."""
        find = view.from_recording

        def event_in_view(event: Transfer | Reading) -> Transfer | Reading:
            if isinstance(event, Reading):
                return Reading(list(map(find, event.values)), event.serial)
            sent, received = (
                side and list(map(find, side)) for side in (event.sent, event.received)
            )
            return replace(event, sent=sent, received=received)

        return Traffic(
            list(map(event_in_view, self.events)),
            set(map(find, self.imported)),
            {find(new): find(old) for new, old in self.overwritten.items()},
            list(map(find, self.used_unrecorded)),
        )


class Posting(NamedTuple):
    """One send or receive that an operator is about to start."""

    route: Route
    tensors: list[Tensor]
    is_send: bool


def is_point_to_point(operator: str) -> bool:
    return operator in (*_SENDS, *_RECEIVES, _BATCH)


def postings_of(operator: str, arguments: dict[str, Any]) -> list[Posting]:
    """Read a call of an operator that ``is_point_to_point``, with its arguments by name."""
    members = members_in(arguments)
    tensors = flat_tensors(arguments["tensors" if "tensors" in arguments else "tensor"])
    if operator == _BATCH:
        lists = (arguments[name] for name in ("op_list", "peer_list", "tag_list"))
        return [
            Posting(Route(members, tag, members[index]), [tensor], action == "isend")
            for action, index, tag, tensor in zip(*lists, tensors, strict=True)
        ]
    index = arguments.get("dst", arguments.get("src"))
    route = Route(members, arguments["tag"], None if index is None else members[index])
    return [Posting(route, tensors, operator in _SENDS)]
