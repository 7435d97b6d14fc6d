"""Remembers the terms that audits found at zero or too small to see, and the faulty ones."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from gradaudit.tape.origin import Origin
from gradaudit.watching.tripwires.shape import GraphTerm

_WAKING_FACTOR = 1000.0  # over the gradient that an audit saw; batches differ by far less


@dataclass(eq=False)
class Wire:
    origin: Origin
    limit: float = 0.0  # a gradient up to this size has been audited and may be applied
    audited_size: float = 0.0  # the same, whatever the audit found
    is_honest_awake: bool = False  # only its coefficient is zero, and it was audited without that
    is_cut: bool = False  # under "drop", from now on
    fault: str = ""  # the error for which it is; none while it is dormant

    @property
    def title(self) -> str:
        return f"the term{self.origin.at_line()}"

    def saw(self, peak: float, is_cleared: bool) -> None:
        """Raise the limits, since an audit has seen the term send a gradient of this size."""
        self.audited_size = max(self.audited_size, _WAKING_FACTOR * peak)
        if is_cleared:
            self.limit = max(self.limit, _WAKING_FACTOR * peak)

    def was_audited_at(self, peak: float) -> bool:
        return bool(self.fault) or peak <= self.audited_size

    def was_cleared_at(self, peak: float) -> bool:
        return bool(self.fault) or peak <= self.limit


class Wires:
    def __init__(self) -> None:
        self._by_key: dict[Hashable, Wire] = {}
        self._by_signature: dict[Hashable, Wire] = {}
        self._seen_visible: set[Hashable] = set()

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def get(self, term: GraphTerm) -> Wire | None:
        """Return the term's wire. Where the number of like terms varies, they share one."""
        if term.key in self._by_key or term.key in self._seen_visible:
            return self._by_key.get(term.key)
        return self._by_signature.get(term.signature)

    def is_new(self, term: GraphTerm) -> bool:
        return term.key not in self._by_key and term.key not in self._seen_visible

    def has_been_visible(self, term: GraphTerm) -> bool:
        return term.key in self._seen_visible

    def arm(self, term: GraphTerm, origin: Origin) -> Wire:
        wire = self._by_key.setdefault(term.key, Wire(origin))
        self._by_signature[term.signature] = wire
        return wire

    def saw_visible(self, term: GraphTerm, is_cleared: bool) -> None:
        """Take the wire off a term that has been visible, even if it is later at zero again."""
        if (wire := self._by_key.get(term.key)) is not None:
            wire.saw(math.inf, is_cleared)
        if is_cleared:
            self._seen_visible.add(term.key)
            self._by_key.pop(term.key, None)
