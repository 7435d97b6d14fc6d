"""Pairs the ranks' sends with their receives, to find values that cross without their derivative.

No audit follows a gradient through such a message. So one that depends on a rank's weights and
reaches another's loss is unchecked, and so is one of which only one end is known.
"""

from collections.abc import Iterator, Mapping

from gradaudit.distributed.statement import Message, Statement

Place = tuple[int, int]  # a rank, and a position among its messages
Unfollowed = Iterator[tuple[set[int], str]]  # the ranks at its ends, and the unchecked item

_WHAT = "the gradient between ranks"
_CROSSES = (
    f"{_WHAT}: a value that depends on weights is sent{{}} and reaches another rank's loss{{}}; "
    "gradients are not followed through messages"
)
_UNKNOWN_SOURCE = f"{_WHAT}: what is received{{}} reaches the loss, and no audit saw it sent"
_UNKNOWN_USE = f"{_WHAT}: a value that depends on weights is sent{{}}, and no audit saw it received"


def unfollowed_messages(statements: Mapping[int, Statement]) -> Unfollowed:
    post = _Post(statements)
    for rank, statement in statements.items():
        for position, message in enumerate(statement.messages):
            if message.is_used:
                yield from post.trace((rank, position))
            elif message.has_weights and post.is_lost(rank, message):
                yield {rank}, _UNKNOWN_USE.format(message.where)


class _Post:
    """All ranks' messages, by their routes."""

    def __init__(self, statements: Mapping[int, Statement]) -> None:
        self._statements = statements
        self._routes: dict[tuple[bool, int, int | str], dict[int, list[int]]] = {}
        for rank, statement in statements.items():
            for position, message in enumerate(statement.messages):
                route = self._routes.setdefault((message.is_sent, message.group, message.tag), {})
                route.setdefault(rank, []).append(position)

    def trace(self, used: Place) -> Unfollowed:
        """Follow a received message back through the ranks that passed it on."""
        pending, seen, where = [used], {used}, self._at(used).where
        while pending:
            place = pending.pop()
            if self._is_unexplained(place):
                yield {used[0]}, _UNKNOWN_SOURCE.format(where)
                return
            for sender, position in self._sends_for(place):
                send = self._at((sender, position))
                if send.has_weights:
                    yield {used[0], sender}, _CROSSES.format(send.where, where)
                    return
                earlier = {(sender, source) for source in send.made_from} - seen
                seen |= earlier
                pending += earlier

    def is_lost(self, rank: int, send: Message) -> bool:
        """Return whether the audit of the rank that it went to has seen too few receives."""
        peer = send.peer
        if peer not in self._statements or peer is None or not self._statements[rank].is_audited:
            return False
        return len(self._between(peer, rank, send, False)) < len(
            self._between(rank, peer, send, True)
        )

    def _sends_for(self, place: Place) -> Iterator[Place]:
        """Yield the sends that it may be. Order decides if both ends have seen equally many."""
        (rank, position), receive = place, self._at(place)
        for sender in self._senders(rank, receive):
            sends = self._between(sender, rank, receive, True)
            receives = self._between(rank, sender, receive, False)
            if len(sends) == len(receives):
                sends = [sends[receives.index(position)]]
            yield from ((sender, send) for send in sends)

    def _is_unexplained(self, place: Place) -> bool:
        """Return whether the other ranks' audits have seen too few sends for this receive."""
        rank, receive = place[0], self._at(place)
        if receive.is_collective or not self._statements[rank].is_audited:
            return False
        senders = self._senders(rank, receive)
        sends = sum(len(self._between(sender, rank, receive, True)) for sender in senders)
        own = self._routes[False, receive.group, receive.tag][rank]
        return sends < sum(receive.peer in (None, self._at((rank, n)).peer) for n in own)

    def _senders(self, rank: int, receive: Message) -> list[int]:
        senders = self._routes.get((True, receive.group, receive.tag), {})
        return [sender for sender in senders if sender != rank and receive.peer in (None, sender)]

    def _between(self, rank: int, peer: int, like: Message, is_sent: bool) -> list[int]:
        """Return where a rank sends or receives on this route, as far as ``peer`` may be meant."""
        own = self._routes.get((is_sent, like.group, like.tag), {}).get(rank, [])
        return [position for position in own if self._at((rank, position)).peer in (None, peer)]

    def _at(self, place: Place) -> Message:
        return self._statements[place[0]].messages[place[1]]
