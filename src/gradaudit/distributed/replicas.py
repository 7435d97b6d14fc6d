"""Which ranks hold the same parameter, and which ranks make up one job."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gradaudit.distributed.statement import ParameterEntry, Sketch, Statement
from gradaudit.numerics import thresholds

Vector = NDArray[np.float64]
Group = tuple[int, ...]
T = TypeVar("T", bound=Hashable)


def size(vector: Vector) -> float:
    return math.sqrt(vector.dot(vector))


def vector(sketch: Sketch | None) -> Vector:
    if sketch is None:
        return np.zeros(thresholds.SKETCH_SIZE)
    return np.frombuffer(sketch, np.float32).astype(np.float64)


def grouped(keys: Mapping[int, Hashable]) -> list[Group]:
    groups: dict[Hashable, list[int]] = {}
    for rank, key in sorted(keys.items()):
        groups.setdefault(key, []).append(rank)
    return [tuple(group) for group in groups.values()]


def connected(items: Iterable[T], links: Iterable[Iterable[T]]) -> dict[T, T]:
    """Return for each item one that stands for all that links join it to."""
    leaders = {item: item for item in items}

    def leader_of(item: T) -> T:
        while leaders[item] != item:
            leaders[item] = leaders[leaders[item]]
            item = leaders[item]
        return item

    for link in links:
        members = list(link)
        for member in members[1:]:
            leaders[leader_of(member)] = leader_of(members[0])
    return {item: leader_of(item) for item in leaders}


class Copies:
    """One name on the ranks that have it. Sketches of shards are summed to those of the whole."""

    def __init__(self, name: str, entries: dict[int, ParameterEntry]) -> None:
        self.name, self.entries = name, entries
        rounding = thresholds.ROUNDINGS_OF_A_SUM * max(e.rounding for e in entries.values())
        self.tolerance = max(rounding, thresholds.RANKS_AGREE_WITHIN)
        self.final = self._wholes(lambda entry: (entry.whole, entry.final))
        self.after = self._wholes(lambda entry: (entry.whole_after, entry.after))
        self.weight = self._wholes(lambda entry: (entry.whole_weight, entry.weight))
        self.first_weight = self._wholes(lambda entry: (entry.whole_weight, entry.first_weight))
        self.delivered = {rank: vector(entry.delivered) for rank, entry in entries.items()}
        self.followers: list[int] = []  # the ranks that leave its step to another
        self._follow_the_owner()

    @cached_property
    def stepping_alike(self) -> list[Group]:
        return self.alike(self.final, self.entries)

    @cached_property
    def moving_alike(self) -> list[Group]:
        return [group for group in self.stepping_alike if size(self.final[group[0]])]

    @cached_property
    def declared(self) -> list[Group]:
        return grouped({r: e.declared for r, e in self.entries.items() if e.declared is not None})

    @cached_property
    def reduced(self) -> list[Group]:
        """Ranks that step with one gradient, although their backward calls gave different ones."""
        return [group for group in self.moving_alike if not self.are_alike(self.delivered, group)]

    @cached_property
    def is_sharded(self) -> bool:
        return any(entry.whole_weight != rank for rank, entry in self.entries.items())

    def alike(self, sketches: Mapping[int, Vector], ranks: Iterable[int]) -> list[Group]:
        """Group the ranks that have equal sketches. Sorting brings those together."""
        ranks = list(ranks)
        if len(ranks) < 2:
            return [tuple(ranks)] if ranks else []
        table = np.array([sketches[rank] for rank in ranks])
        order = np.lexsort(table.T[::-1])
        table = table[order]
        gaps = np.linalg.norm(np.diff(table, axis=0), axis=1)
        starts = np.flatnonzero(gaps > self.tolerance * np.linalg.norm(table[1:], axis=1)) + 1
        parts = np.split(np.array(ranks)[order], starts)
        return sorted(tuple(sorted(part.tolist())) for part in parts)

    def are_alike(self, sketches: Mapping[int, Vector], ranks: Iterable[int]) -> bool:
        return len(self.alike(sketches, ranks)) <= 1

    def _follow_the_owner(self) -> None:
        """Take the gradient of the rank that steps for all, where optimizer state is sharded."""
        owners = [rank for rank, entry in self.entries.items() if entry.final is not None]
        if len(owners) > 1 and all(entry.has_own_rule for entry in self.entries.values()):
            # Such an optimizer may pass over what the other ranks are left with.
            total = np.sum(list(self.delivered.values()), axis=0)
            owners = [rank for rank in owners if self._is_parallel(self.final[rank], total)]
        if len(owners) != 1 or self.is_sharded:
            return
        (owner,) = owners
        for rank, entry in self.entries.items():
            has_handed_over = rank != owner and entry.delivered is not None
            if has_handed_over and self.are_alike(self.weight, (rank, owner)):
                self.followers.append(rank)
                self.final[rank] = self.final[owner]
                if not self.entries[owner].is_edited:
                    self.after[rank] = self.after[owner]

    def _is_parallel(self, first: Vector, second: Vector) -> bool:
        gap = size(first * size(second) - second * size(first))
        return gap < self.tolerance * size(first) * size(second)

    def _wholes(
        self, read: Callable[[ParameterEntry], tuple[int, Sketch | None]]
    ) -> dict[int, Vector]:
        parts = {rank: read(entry) for rank, entry in self.entries.items()}
        wholes: dict[int, Vector] = {}
        for whole, sketch in parts.values():
            wholes[whole] = wholes[whole] + vector(sketch) if whole in wholes else vector(sketch)
        return {rank: wholes[whole] for rank, (whole, _) in parts.items()}


def copies_in(statements: Mapping[int, Statement]) -> list[Copies]:
    by_name: dict[str, dict[int, ParameterEntry]] = {}
    for rank, statement in statements.items():
        for entry in statement.entries:
            by_name.setdefault(entry.name, {})[rank] = entry
    return [Copies(name, entries) for name, entries in by_name.items()]


def groups_in_loss(statements: Mapping[int, Statement]) -> list[Group]:
    members: dict[int, list[int]] = {}
    for rank, statement in statements.items():
        for group in statement.groups:
            members.setdefault(group, []).append(rank)
    return [tuple(ranks) for ranks in members.values()]


def jobs(statements: Mapping[int, Statement], parameters: list[Copies]) -> list[Group]:
    """Group the ranks by job. Those that nothing joins, as in a sweep, train their own models."""
    links = {group for copies in parameters for group in (*copies.declared, *copies.reduced)}
    if any(statement.crosses for statement in statements.values()):  # as by a sum in a hook
        links |= {group for copies in parameters for group in copies.moving_alike}
    return grouped(connected(statements, [*links, *groups_in_loss(statements)]))


class Replicas:
    """Equal bits alone do not make replicas: shards may start equal, above all at zero."""

    def __init__(self, statements: Mapping[int, Statement], parameters: list[Copies]) -> None:
        self._parameters, self._in_loss = parameters, groups_in_loss(statements)
        self._kinds: dict[Group, tuple[set[int | None], set[int | None]]] = {}

    def of(self, copies: Copies) -> list[Group]:
        """Return the groups of ranks that are meant to hold this parameter alike."""
        shared = [rank for rank, entry in copies.entries.items() if not entry.is_private]
        began_alike = copies.alike(copies.first_weight, shared)
        meant = [group for group in began_alike if self._is_meant_alike(copies, group)]
        return grouped(connected(copies.entries, [*copies.declared, *meant]))

    def _is_meant_alike(self, copies: Copies, group: Group) -> bool:
        members = set(group)
        if not any(len(members.intersection(ranks)) > 1 for ranks in self._in_loss):
            return True  # these ranks differ in their data alone
        with_shards, with_sums = self._regions(group)
        entry = copies.entries[group[0]]
        if not with_shards:  # as when all ranks make their experts from one seed
            return entry.region in with_sums
        return not entry.began_constant or entry.region not in with_shards

    def _regions(self, group: Group) -> tuple[set[int | None], set[int | None]]:
        """Return the regions with a weight that began different, and those with a reduced one."""
        if group not in self._kinds:
            with_shards, with_sums = self._kinds[group] = set(), set()
            for copies in self._parameters:
                if not copies.entries.keys() >= set(group):
                    continue
                region = copies.entries[group[0]].region
                if not copies.are_alike(copies.first_weight, group):
                    with_shards.update((region, None))
                elif any(set(group) <= set(ranks) for ranks in copies.reduced):
                    with_sums.add(region)
        return self._kinds[group]
