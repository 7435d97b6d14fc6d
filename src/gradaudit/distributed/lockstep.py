"""Carries gradients back through collectives, together with the other members of their groups.

The members first agree through the store that all of them are ready, with the same collectives.
Only then do tensors travel, on gloo groups of our own, where every wait has a timeout.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from gradaudit.distributed.heartbeat import HeartbeatMonitor
from gradaudit.distributed.registry import RankRegistry, wait_until
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.collectives import Collective
from gradaudit.torch_api import distributed

Members = tuple[int, ...]
Exchange = tuple[Collective, int]  # with the number of elements in this rank's inputs
WHAT = "the gradient through collectives"
_GO = "go"
# Any other outcome is the reason why there is no exchange.
_ABSENT = "another rank did not audit the same backward"
_DEAD = "another rank stopped in the middle of its audit"


class Lockstep:
    def __init__(self, registry: RankRegistry) -> None:
        self._registry, self._store = registry, registry.store
        self._groups: dict[Members, Any] = {}  # None once one has failed
        self._to_come: deque[Exchange] = deque()
        self._keys_to_delete: dict[Members, list[str]] = {}

    def decline(self, occasion: str) -> None:
        """Spare the others their wait."""
        for members in distributed.all_groups():
            self._store.set(f"{_name(members)}/declined", occasion)

    @contextmanager
    def session(self, occasion: str, exchanges: Sequence[Exchange], wait: float) -> Iterator[None]:
        """Agree to make these exchanges in the block. If it ends early, tell the others."""
        signatures: dict[Members, list[str]] = {}
        for collective, _ in exchanges:
            signatures.setdefault(collective.members, []).append(collective.pattern)
        try:
            outcomes = {
                members: self._agree(members, occasion, ",".join(signatures[members]), wait)
                for members in sorted(signatures)
            }
            self._to_come = deque(each for each in exchanges if outcomes[each[0].members] == _GO)
            for outcome in outcomes.values():
                if outcome != _GO:
                    raise UncheckedError(f"{WHAT}: {outcome}")
            yield
        finally:
            while self._to_come:
                collective, _ = self._to_come[0]
                length = max(part.stop for part in collective.received)
                with suppress(UncheckedError):
                    self._exchange(torch.zeros(length, device="cpu"), has_failed=True)

    def adjoint(self, gradient: Tensor) -> Tensor:
        """Turn the flat gradient of the next collective's outputs into that of its inputs."""
        return self._exchange(gradient.cpu(), has_failed=False).to(gradient.device, gradient.dtype)

    def _exchange(self, gradient: Tensor, has_failed: bool) -> Tensor:
        """Every part carries one more number, which says whether its sender has failed."""
        collective, length = self._to_come.popleft()
        gradient = gradient.double()  # so that the members cannot differ in their dtype
        flag = gradient.new_full((1,), float(has_failed))
        try:
            group = self._group(collective)
            if collective.pattern == "all_reduce":
                total = torch.cat([gradient, flag])
                group.allreduce([total]).wait()
                total, failures = total[:-1], total[-1]
            else:
                total, failures = _send_back(group, collective, gradient, flag, length)
        except RuntimeError:
            self._groups[collective.members] = None
            raise UncheckedError(f"{WHAT}: the connection to another rank failed") from None
        if failures:
            raise UncheckedError(f"{WHAT}: another rank could not derive its part")
        return total * collective.scale

    def _group(self, collective: Collective) -> Any:
        members = collective.members
        if members not in self._groups:
            place = self._store, f"{_name(members)}/gloo", collective.index, len(members)
            self._groups[members] = distributed.new_gloo_group(*place, self._registry.patience)
        if self._groups[members] is None:
            raise RuntimeError("it has failed before")
        return self._groups[members]

    def _agree(self, members: Members, occasion: str, signature: str, wait: float) -> str:
        """Return whether all members take part, or why not.

        The outcome is written once, so all members read the same, however late they come.
        """
        store, topic = self._store, f"{_name(members)}/{occasion}"
        outcome, declined = f"{topic}/outcome", f"{_name(members)}/declined"
        first = store.compare_set(f"{topic}/signature", "", signature)
        is_usable = first == signature.encode() and self._groups.get(members, True) is not None
        # Its forward has met all the others by now, so one that is not registered has no watch.
        wait *= self._registry.count("present") == self._registry.size
        if is_usable and store.add(topic, 1) == len(members):
            store.compare_set(outcome, "", _GO)
        # Each listens to the next alone, so that the messages grow linearly with the members.
        following = members[(members.index(self._registry.rank) + 1) % len(members)]
        neighbour = HeartbeatMonitor(self._registry, following)

        def is_settled() -> bool:
            neighbour.listen()
            if neighbour.has_stopped:
                return True
            has_declined = self._registry.has(declined) and store.get(declined) == occasion.encode()
            return (
                self._registry.has(outcome)
                or has_declined
                or bool(self._registry.count("finished"))
            )

        if is_usable:
            wait_until(is_settled, wait)
        otherwise = _DEAD if neighbour.has_stopped else _ABSENT
        result: str = store.compare_set(outcome, "", otherwise).decode()
        if result == _GO and self._registry.rank == members[0]:  # all have left the last one behind
            for key in self._keys_to_delete.get(members, ()):
                store.delete_key(key)
            self._keys_to_delete[members] = [topic, outcome, f"{topic}/signature"]
        return result


def _send_back(
    group: Any, collective: Collective, gradient: Tensor, flag: Tensor, length: int
) -> tuple[Tensor, Tensor]:
    """Send each member the gradient of what it sent. Return this rank's, and the failures."""
    outgoing = [torch.cat([gradient[part], flag]) for part in collective.received]
    sizes = [part.stop - part.start + 1 for part in collective.sent]
    incoming = gradient.new_empty(sum(sizes))
    group.alltoall_base(incoming, torch.cat(outgoing), sizes, list(map(len, outgoing))).wait()
    total, failures = gradient.new_zeros(length), flag.new_zeros(())
    for part, returned in zip(collective.sent, incoming.split(sizes), strict=True):
        total[part] += returned[:-1]
        failures += returned[-1]
    return total, failures


def _name(members: Members) -> str:
    return f"lockstep/{hash(members)}"
