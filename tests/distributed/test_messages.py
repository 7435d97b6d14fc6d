"""How the judge pairs the ranks' sends with their receives. It needs no process group."""

import pytest

from gradaudit.distributed.messages import unfollowed_messages
from gradaudit.distributed.statement import Message, Statement


def send(peer, weights=False, made_from=(), tag=0):
    return Message(7, tag, peer, "", True, has_weights=weights, made_from=list(made_from))


def receive(peer, used=False, tag=0):
    return Message(7, tag, peer, "", False, is_used=used)


DATA, METRIC = send(1), send(1, weights=True)
USED, LOGGED = receive(0, used=True), receive(0)
# Each rank's messages, and the ranks that must be told of an unchecked item.
JOBS = {
    "data, then a metric": ([[DATA, METRIC], [USED, LOGGED]], set()),
    "the metric is used": ([[DATA, METRIC], [LOGGED, USED]], {0, 1}),
    "tags cross": ([[send(1, True, tag=1), DATA], [USED, receive(0, tag=1)]], set()),
    "order is unknown": ([[DATA, METRIC], [USED]], {0, 1}),
    "the send was not seen": ([[], [USED]], {1}),
    "the receive was not seen": ([[METRIC], []], {0}),
    "unseen data": ([[DATA], []], set()),
    "a metric for a third rank": ([[DATA, send(2, True)], [USED], [LOGGED]], set()),
    "from any rank": ([[DATA], [receive(None, True), receive(None)], [METRIC]], {1, 2}),
    "passed on": ([[METRIC], [LOGGED, send(2, made_from=[0])], [receive(1, True)]], {0, 2}),
    "not passed on": ([[METRIC], [LOGGED, send(2)], [receive(1, True)]], set()),
}


@pytest.mark.parametrize("name", JOBS)
def test_who_is_told(name):
    messages, expected = JOBS[name]
    statements = {
        rank: Statement([], messages=own, is_audited=True) for rank, own in enumerate(messages)
    }
    assert {rank for ends, _ in unfollowed_messages(statements) for rank in ends} == expected
