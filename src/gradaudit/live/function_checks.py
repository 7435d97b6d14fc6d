"""Checks single calls of custom Functions between audits: each new kind of call, and random ones.

The call is recorded as it runs, and its real backward is observed. That is far cheaper than an
audit, and finds a backward that is wrong only for some sizes, arguments or values.
"""

import math
import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.checks.functions import check_functions
from gradaudit.auditing.examination import examine
from gradaudit.auditing.kernels import Kernels
from gradaudit.live.audit import AuditResult, analysing
from gradaudit.live.inventory import Inventory
from gradaudit.live.listeners import TensorListener
from gradaudit.live.own_work import OwnWork
from gradaudit.live.recording import LiveRecording
from gradaudit.live.tracked import shapes_of
from gradaudit.numerics.reductions import is_non_finite
from gradaudit.numerics.size_classes import size_classes
from gradaudit.numerics.tensors import flat_tensors, is_plain
from gradaudit.report.acceptance import Acceptance
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.function_hooks import Views

SPOT_CHECK = "spot-check"

_GROWTH = 1.1  # of the largest input so far; lengths that creep up must not all bring a check
_DISTINCT_NUMBERS = 8  # of one argument, after which only a number's sign and scale count
_MOST_WAITING = 16  # calls whose backward has not come
_MOST_CALLS_REMEMBERED = 4096


@dataclass
class CallKind:
    """What sets a call of a Function apart from others. Any one new feature makes it new."""

    features: set[object] = field(default_factory=set)
    sizes: dict[Hashable, int] = field(default_factory=dict)  # of its tensors, by their places

    def add(self, other: "CallKind") -> None:
        self.features |= other.features
        for place, size in other.sizes.items():
            self.sizes[place] = max(self.sizes.get(place, 0), size)

    def covers(self, other: "CallKind") -> bool:
        sizes = other.sizes.items()
        is_no_larger = all(size <= _GROWTH * self.sizes.get(place, 0) for place, size in sizes)
        return is_no_larger and self.features >= other.features


@dataclass(eq=False)
class _Check:
    recording: LiveRecording
    inputs: dict[str, Tensor | Node]  # by their names on the tape; a node for all but a leaf
    kind: CallKind
    is_new: bool
    token: Any = None


class FunctionChecks:
    """``is_recording`` tells whether the whole step is on a tape, which then holds the call too."""

    def __init__(
        self,
        inventory: Inventory,
        acceptance: Acceptance,
        work: OwnWork,
        budget: MemoryBudget,
        is_recording: Callable[[], bool],
    ) -> None:
        self.seconds = 0.0  # that random checks have taken
        self._inventory, self._acceptance = inventory, acceptance
        self._work, self._budget, self._is_recording = work, budget, is_recording
        self._sound: set[Hashable] = set()  # the Functions that an audit has found right
        self._checked = CallKind()
        self._since_backward = CallKind()  # what is new in this forward, and has a check by now
        self._known_calls: set[Hashable] = set()  # a shortcut past working out their kind
        self._numbers: dict[Hashable, set[float]] = {}
        self._waiting: list[_Check] = []
        self._running: _Check | None = None
        self._random = random.Random()
        self._calls, self._chosen_call = 0, -1  # counted from the last backward

    @property
    def has_new_kind_on_tape(self) -> bool:
        return bool(self._since_backward.features) and not self._waiting

    def function_begins(self, cls: Any, args: tuple[Any, ...], grad_enabled: bool) -> _Check | None:
        if not grad_enabled or self._running is not None or cls.__module__.startswith("torch."):
            return None
        identity, is_recording = private.identity_of_function(cls), self._is_recording()
        if not (is_recording or identity in self._sound):
            return None  # a new Function makes a new graph
        self._calls += 1
        kind = self._work.check(self._kind_if_new, identity, args)
        if is_recording or (kind is None and self._calls - 1 != self._chosen_call):
            return None
        if len(self._waiting) < _MOST_WAITING:
            self._running = self._timed(self._begin, cls, args, kind, is_spot=kind is None)
        return self._running

    def views_from_now(self) -> Views:
        return [] if self._running is None else self._running.recording.views_from_now()

    def function_ends(self, token: _Check, result: Any, returned: bool) -> None:
        self._running = None
        self._timed(self._end, token, result, returned, is_spot=not token.is_new)

    def observe_backward(self, hooks: ExitStack) -> None:
        for check in self._waiting:
            self._work.audit(check.recording.observe_backward, hooks)

    def conclude(self, audit: AuditResult, learns_from_errors: bool) -> list[AuditResult]:
        """Judge the calls that the backward has run through, and learn from its own audit."""
        if audit.is_complete:
            self._sound |= audit.sound_functions
            if learns_from_errors or not audit.errors:
                self._checked.add(self._since_backward)
        results = []
        for check in [check for check in self._waiting if _has_run(check)]:
            self._waiting.remove(check)
            result = self._timed(self._judge, check, is_spot=not check.is_new)
            self._work.audit(check.recording.release)
            if result is not None:
                results.append(result)
                if learns_from_errors or not result.errors:
                    self._checked.add(check.kind)
        if self._since_backward.features:
            self._since_backward = CallKind()
        return results

    def choose_a_call(self, has_time: bool) -> None:
        """Pick one call of the next forward for a check, if there is time for one."""
        calls, self._calls = self._calls, 0
        self._chosen_call = self._random.randrange(calls) if calls and has_time else -1

    def drop_waiting(self) -> None:
        while self._waiting:
            self._work.audit(self._waiting.pop().recording.release)

    def _timed(self, action: Callable[..., Any], *args: Any, is_spot: bool) -> Any:
        before = self._work.seconds
        result = self._work.audit(action, *args)
        self._work.audit_seconds -= self._work.seconds - before  # or audits would grow rarer
        self.seconds += self._work.seconds - before if is_spot else 0.0
        return result

    def _kind_if_new(self, identity: Hashable, args: tuple[Any, ...]) -> CallKind | None:
        call = identity, *map(_outline, args)
        if call in self._known_calls:
            return None
        kind = CallKind()
        for position, item in enumerate(args):
            kind.features.update(
                (identity, position, f) for f in self._features((identity, position), item)
            )
            if isinstance(item, Tensor) and not item.is_nested:
                kind.sizes[identity, position] = item.numel()
        if self._checked.covers(kind):
            if len(self._known_calls) < _MOST_CALLS_REMEMBERED:
                self._known_calls.add(call)
            return None
        provisional = CallKind()
        for known in (self._checked, self._since_backward):
            provisional.add(known)
        self._since_backward.add(kind)
        return None if provisional.covers(kind) else kind

    def _features(self, place: Hashable, item: Any) -> Iterator[object]:
        if isinstance(item, Tensor) and not item.is_nested:
            yield item.dtype, item.dim(), item.requires_grad, _is_contiguous(item)
            yield from enumerate(size_classes(item.shape))
        elif isinstance(item, int | float) and math.isfinite(item):
            seen = self._numbers.setdefault(place, set())
            if len(seen) < _DISTINCT_NUMBERS:
                seen.add(item)
            yield repr(item) if item in seen else ("scale", item > 0, math.frexp(item)[1])
        else:
            yield item if isinstance(item, str | None) else type(item)

    def _begin(self, cls: Any, args: tuple[Any, ...], kind: CallKind | None) -> _Check | None:
        with private.unobserved():
            given = {id(t): t for t in args if isinstance(t, Tensor) and t.requires_grad}
            sources = {key: tensor.grad_fn or tensor for key, tensor in given.items()}
            names = {
                key: self._inventory.name_of(given[key]) or f"<input {n}>"
                for n, key in enumerate(given)
            }
        if not given:
            return None
        recording = LiveRecording(
            lambda tensor: names.get(id(tensor)), self._budget, TensorListener()
        )
        recording.start()
        for tensor in given.values():
            recording.safely_unobserved(recording.builder.meet_leaf, tensor)
        check = _Check(
            recording, {names[k]: sources[k] for k in given}, kind or CallKind(), bool(kind)
        )
        check.token = recording.function_begins(cls, args, grad_enabled=True)
        return check

    def _end(self, check: _Check, result: Any, returned: bool) -> None:
        recording = check.recording
        if check.token is not None:
            recording.function_ends(check.token, result, returned)
        recording.stop()
        check.token = None
        with private.unobserved():
            outputs = [tensor for tensor in flat_tensors(result) if tensor.requires_grad]
            recording.end_for(outputs, [None] * len(outputs), None)
            own = {tensor.grad_fn for tensor in outputs}
        if (view := recording.view) is None or not outputs:
            recording.release()
            return
        # Its inputs get gradient from elsewhere too, so only what it sends them is observed.
        edges = {edge: value for edge, value in view.edges.items() if edge[0] in own}
        recording.view = replace(view, edges=edges, parameters={})
        self._waiting.append(check)

    def _judge(self, check: _Check) -> AuditResult | None:
        recording, view = check.recording, check.recording.view
        if recording.failure is not None or view is None:
            return None
        with analysing(value.device for value in view.edges.values()), self._budget.workspace():
            seeds = {v: g for v in view.edges.values() if (g := v.observed_grad) is not None}
            if any(map(is_non_finite, seeds.values())):
                return None  # an overflow, which a scaler skips or another rule reports
            tape = recording.own(view.derive(seeds=seeds)).tape
            analysis = Analysis(tape, kernels=Kernels(reuses_results=False))
            for name, source in check.inputs.items():
                if name.startswith("<"):
                    leaves = (
                        [source]
                        if isinstance(source, Tensor)
                        else Graph.from_nodes([source]).leaves
                    )
                    weights = filter(None, map(self._inventory.get, leaves))
                    analysis.stand_ins = {**analysis.stand_ins, name: shapes_of(weights)}
            examination = examine(analysis, self._acceptance, {check_functions: "custom Functions"})
        findings = tuple(finding for finding in examination.findings if finding.parameters)
        unchecked = tuple(examination.unchecked)
        if unchecked and not (check.is_new or findings):
            return None  # a random check that settles nothing is as good as none
        return AuditResult(findings=findings, unchecked=unchecked, checks=(SPOT_CHECK,))


def _has_run(check: _Check) -> bool:
    view = check.recording.view
    return view is None or any(value.stored_grad is not None for value in view.edges.values())


def _is_contiguous(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.is_contiguous()


def _outline(item: Any) -> object:
    if isinstance(item, Tensor) and not item.is_nested:
        return item.shape, item.dtype, item.requires_grad, _is_contiguous(item)
    return item if isinstance(item, int | float | str | None) else type(item)
