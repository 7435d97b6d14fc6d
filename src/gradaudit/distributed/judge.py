"""Judges one step of all ranks, from their statements alone. One rank does this for all."""

import math
from collections.abc import Iterator, Mapping

from gradaudit.distributed.derivative import against_the_derivative
from gradaudit.distributed.messages import unfollowed_messages
from gradaudit.distributed.replicas import Copies, Group, Replicas, copies_in, jobs, size, vector
from gradaudit.distributed.statement import Answer, Problem, ProblemKind, Statement
from gradaudit.distributed.sums import Sum, sum_of, usual_factor, weigh_ranks
from gradaudit.numerics import thresholds
from gradaudit.numerics.means import count_equally_though_uneven

Found = Iterator[tuple[Group, Problem]]
_INCOMPLETE = "gradients across ranks: not all ranks took part in comparing a step"
_OTHER_AUDITS = "the derivative of the job's loss: the ranks audited different backward calls"
_NO_SUM = "the derivative of the job's loss: the step does not hold a plain sum of gradients"
_UNFOLLOWED = "gradients across ranks: the optimizer's tensors are not those that backward reached"


def judge(statements: Mapping[int, Statement], is_complete: bool) -> dict[int, Answer]:
    parameters = copies_in(statements)
    if not all(math.isfinite(size(final)) for p in parameters for final in p.final.values()):
        return {rank: Answer(is_compared=False) for rank in statements}  # another rule reports it
    answers = {rank: Answer() for rank in statements}
    for copies in parameters:
        for rank in copies.followers:
            answers[rank].stepped_elsewhere.append(copies.name)
    unfollowed: set[int] = set()
    for ends, item in unfollowed_messages(statements):
        unfollowed |= ends
        for rank in ends:
            answers[rank].unchecked += [] if item in answers[rank].unchecked else [item]
    for ranks in jobs(statements, parameters):
        own = {rank: statements[rank] for rank in ranks}
        own_parameters = parameters if len(own) == len(statements) else copies_in(own)
        job = _Job(own, own_parameters, is_derived=unfollowed.isdisjoint(ranks))
        for group, problem in job.problems():
            for rank in group:
                _enter(answers[rank], problem, is_complete)
        for rank in ranks:
            answers[rank].unchecked += dict.fromkeys(job.unchecked)
            answers[rank].shards = job.shards if answers[rank].problems else []
    return answers


def _enter(answer: Answer, problem: Problem, is_complete: bool) -> None:
    if not is_complete:  # what the missing ranks delivered might explain it
        answer.unchecked += [] if _INCOMPLETE in answer.unchecked else [_INCOMPLETE]
        return
    for known in answer.problems:
        if (known.kind, known.term) == (problem.kind, problem.term):
            known.names += problem.names
            return
    details = problem.evidence, problem.term, problem.right_ratio
    answer.problems.append(Problem(problem.kind, list(problem.names), *details))


class _Job:
    def __init__(
        self, statements: Mapping[int, Statement], parameters: list[Copies], is_derived: bool
    ) -> None:
        """``is_derived`` is false if the ranks' derivatives lack what passes through messages."""
        self._is_derived = is_derived
        self.unchecked: list[str] = []
        self.shards = [
            p.name for p in parameters if p.is_sharded or not p.are_alike(p.weight, p.entries)
        ]
        self._statements, self._parameters = statements, parameters
        self._is_model_parallel = any(s.is_model_parallel for s in statements.values())
        self._is_weighted = False

    def problems(self) -> Found:
        """Run the stages of the comparison. Each judges only what the earlier ones have left."""
        statements = self._statements.values()
        is_lossy = any(statement.has_lossy_hook for statement in statements)
        is_followed = all(statement.is_followed for statement in statements)
        if (is_lossy or not is_followed) and any(statement.crosses for statement in statements):
            self.unchecked.append(_NO_SUM)
        if is_lossy:
            return
        clipping = list(self._clipped_apart())
        yield from clipping
        if clipping:
            return
        apart = list(self._replicas_apart())
        edited = list(self._edits_without_a_sum())
        yield from edited
        named = {name for _, problem in edited for name in problem.names}
        yield from ((group, p) for group, p in apart if p.names[0] not in named)
        named |= {name for _, problem in apart for name in problem.names}
        if is_followed:
            yield from self._wrong_sums([p for p in self._parameters if p.name not in named])
            yield from self._uneven_means()
            yield from self._same_gradients()

    def _clipped_apart(self) -> Found:
        for copies in self._parameters:
            entries = {r: e for r, e in copies.entries.items() if size(vector(e.after))}
            factors = [entry.clipped_by * entry.rescaled_by for entry in entries.values()]
            if not factors or max(factors) - min(factors) <= copies.tolerance * max(factors):
                continue
            evidence = f"the factors run from {min(factors):.3g} to {max(factors):.3g}"
            is_summed_later = copies.stepping_alike != copies.alike(copies.after, copies.entries)
            if is_summed_later and copies.reduced and not copies.is_sharded:
                if len({entry.clipped_by for entry in entries.values()}) > 1:
                    yield (
                        tuple(entries),
                        Problem(ProblemKind.CLIPPED_BEFORE_SUM, [copies.name], evidence),
                    )
            elif copies.declared or self._is_model_parallel:
                yield tuple(entries), Problem(ProblemKind.CLIPPED_APART, [copies.name], evidence)

    def _replicas_apart(self) -> Found:
        replicas = Replicas(self._statements, self._parameters)
        largest = max((size(f) for p in self._parameters for f in p.final.values()), default=0.0)
        # Replicas that compute one gradient each differ by their rounding, which may be all of it.
        negligible = thresholds.NEGLIGIBLE_GRADIENT * largest * self._is_model_parallel
        for copies in self._parameters:
            for group in {*replicas.of(copies), *copies.reduced}:
                if not copies.are_alike(copies.final, group):
                    if max(size(copies.final[rank]) for rank in group) > negligible:
                        yield group, Problem(ProblemKind.APART, [copies.name])
                elif size(copies.final[group[0]]) and not copies.are_alike(copies.weight, group):
                    yield group, Problem(ProblemKind.OTHER_WEIGHTS, [copies.name])

    def _edits_without_a_sum(self) -> Found:
        """Find the edits of gradients that the ranks did not join, which are one rank's own."""
        if self._is_model_parallel or any(map(_is_joined_after_backward, self._parameters)):
            return
        for copies in self._parameters:
            if editors := tuple(rank for rank, e in copies.entries.items() if e.is_edited):
                yield editors, Problem(ProblemKind.EDITED, [copies.name])

    def _wrong_sums(self, parameters: list[Copies]) -> Found:
        after_edits = any(map(_is_changed_apart, self._parameters))
        by_group: dict[Group, list[Sum]] = {}
        for copies in parameters:
            if all(entry.final is None for entry in copies.entries.values()):
                continue  # another rule reports what no rank steps
            if any(entry.delivered is not None for entry in copies.entries.values()):
                for group in copies.stepping_alike:
                    each = sum_of(copies, group, self._statements, after_edits)
                    by_group.setdefault(group, []).append(each)
            elif any(map(size, copies.final.values())):
                self.unchecked.append(_UNFOLLOWED)
        factors: dict[Sum, float] = {}
        for sums in by_group.values():
            if after_edits and not any(each.fits(each.factor or 0.0) for each in sums):
                self._is_weighted |= weigh_ranks(sums)
            usual = usual_factor(sums)
            for each in sums:
                # Between shards, a factor of its own may be what makes a gradient right.
                factor = (self._is_model_parallel and each.factor) or usual
                if each.fits(factor):
                    factors[each] = factor
                else:
                    yield (
                        each.group,
                        Problem(ProblemKind.NOT_THE_SUM, [each.copies.name], each.describe(usual)),
                    )
        yield from self._wrong_derivatives(factors, after_edits)

    def _wrong_derivatives(self, factors: dict[Sum, float], after_edits: bool) -> Found:
        statements = self._statements.values()
        if not self._is_derived or not any(statement.crosses for statement in statements):
            return
        if len({tuple(statement.audited) for statement in statements}) > 1:
            self.unchecked.append(_OTHER_AUDITS)
        elif factors:
            is_rescaled = after_edits or any(statement.is_rescaled for statement in statements)
            yield from against_the_derivative(factors, self._statements, is_rescaled)

    def _same_gradients(self) -> Found:
        if self._is_model_parallel:
            return
        for group in {group for p in self._parameters for group in p.declared if len(group) > 1}:
            own = [
                p for p in self._parameters if group in p.declared and size(p.delivered[group[0]])
            ]
            gaps = (
                size(p.delivered[rank] - p.delivered[group[0]]) / size(p.delivered[group[0]])
                for p in own
                for rank in group[1:]
            )
            if own and max(gaps) <= thresholds.RANKS_AGREE_WITHIN:
                yield group, Problem(ProblemKind.SAME_GRADIENT, [copies.name for copies in own])

    def _uneven_means(self) -> Found:
        reduced = [p for p in self._parameters if p.reduced]
        if not reduced or self._is_weighted:
            return
        ranks = tuple(self._statements)
        for term in set.intersection(*(set(s.means) for s in self._statements.values())):
            means = [statement.means[term] for statement in self._statements.values()]
            counts = [sum(count for count, _ in own) for own in means]
            shares = [sum(share for _, share in own) for own in means]
            if evidence := count_equally_though_uneven(counts, shares):
                yield (
                    ranks,
                    Problem(ProblemKind.UNEVEN_MEAN, [p.name for p in reduced], evidence, term),
                )


def _is_joined_after_backward(copies: Copies) -> bool:
    entries = copies.entries
    if any(
        entry.after is not None and entry.whole != entry.whole_after for entry in entries.values()
    ):
        return True
    return any(not copies.are_alike(copies.after, group) for group in copies.reduced)


def _is_changed_apart(copies: Copies) -> bool:
    """Return whether the step's gradient is more than what backward left, times one factor."""
    return any(e.is_edited for e in copies.entries.values()) or _is_joined_after_backward(copies)
