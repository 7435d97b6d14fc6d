"""Works out from one rank's tape what each of its messages was made from, and where it went.

Every value gets a set of sources, held as the bits of an integer: this rank's weights, and each
message that it received. Sources follow the tape's operations, and also values that leave torch
and come back, as a pickled tensor does.
"""

import struct
from collections import deque
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from gradaudit.distributed.statement import Message, group_id
from gradaudit.distributed.transfers import Reading, Traffic, Transfer
from gradaudit.live.python_constants import constants_of
from gradaudit.numerics.dependence import is_no_coincidence
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.tensors import is_plain
from gradaudit.report.acceptance import Acceptance
from gradaudit.tape.graph import Kind, Op, Tape, Value

_WEIGHTS = 1  # the bit of this rank's weights; those of the received messages follow
_EXCERPT_BYTES = 8  # of a tensor, to know it again in a pickle; chance matches fewer too often
_FEWEST_DISTINCT_BYTES = 3  # in an excerpt; zeros and ones are found in any pickle
_ELEMENTS_SEARCHED = 2**16  # for that excerpt, so that a large tensor is not copied


def messages_of(tape: Tape, traffic: Traffic, acceptance: Acceptance) -> list[Message]:
    """List this rank's sends and receives in order. One that is accepted counts as data."""
    if not traffic.transfers:
        return []
    flow = _Flow(tape, traffic)
    in_loss = flow.sources_of([*tape.seeds, *traffic.used_unrecorded])
    messages: list[Message] = []
    places: dict[int, int] = {}  # of the received messages, by their bits
    for transfer in traffic.transfers:
        (members, tag, peer), origin = transfer.route, transfer.origin
        is_data = acceptance.reason("detached", origin.scopes(), [], origin.mark) is not None
        address = group_id(members), tag, peer, origin.at_line()
        if transfer.sent is not None:
            sources = 0 if is_data else flow.sent[transfer]
            message = Message(*address, is_sent=True, has_weights=bool(sources & _WEIGHTS))
            message.made_from = [place for bit, place in places.items() if sources & bit]
            messages.append(message)
        if transfer.received is not None:
            bit = 0 if is_data else flow.bits[transfer]
            places[bit] = len(messages)
            messages.append(Message(*address, is_sent=False, is_used=bool(in_loss & bit)))
    return messages


class _Flow:
    """The sources of every value, from one pass over the tape."""

    def __init__(self, tape: Tape, traffic: Traffic) -> None:
        self.bits = {each: _WEIGHTS << n for n, each in enumerate(traffic.transfers, start=1)}
        self.sent: dict[Transfer, int] = {}
        self._overwritten, self._unseen_imports = traffic.overwritten, set(traffic.imported)
        self._sources: dict[Value, int] = {}
        self._outside = _OutsideTorch(tape.ops[_start_of_graph(tape)].serial if tape.ops else 0)
        events = deque(traffic.events)
        for op in tape.ops:
            while events and events[0].serial <= op.serial:
                self._follow_event(events.popleft())
            self._follow_op(op)
        for event in events:
            self._follow_event(event)

    def sources_of(self, values: Iterable[Value]) -> int:
        own = (self._sources.get(v, 0) | (_WEIGHTS if v.depends_on_weights else 0) for v in values)
        return reduce(or_, own, 0)

    def _follow_event(self, event: Transfer | Reading) -> None:
        if isinstance(event, Reading):
            for value in event.values:
                if sources := self.sources_of([value]):
                    self._outside.add(value, sources, event.serial)
            return
        self._import(event.sent or ())
        self.sent[event] = sources = self.sources_of(event.sent or ())
        # The result of a collective also holds what this rank put in.
        passed_on = sources & ~_WEIGHTS
        self._sources.update(dict.fromkeys(event.received or (), passed_on | self.bits[event]))

    def _follow_op(self, op: Op) -> None:
        inputs = op.inputs[1:] if op.traits.ignores_self else op.inputs
        if op.kind is Kind.EXIT and op.function_call is not None:
            inputs = [*inputs, *op.function_call.inputs]
        replaced = [self._overwritten[v] for v in op.outputs if v in self._overwritten]
        self._import(inputs)
        sources = self.sources_of([*inputs, *replaced]) | self._outside.sources_of_numbers(op)
        if replaced or op.traits.name == "lift_fresh":
            sources |= self._outside.sources_of_tensor(op.outputs[0])
        # An index or a mask has no derivative. A view of floats as bytes still holds the floats.
        decides = op.kind is Kind.COMPUTE and any(value.continuous for value in inputs)
        if sources:
            self._sources.update((v, sources) for v in op.outputs if v.continuous or not decides)

    def _import(self, values: Iterable[Value]) -> None:
        """Find the sources of constants from outside torch, when they are first used."""
        for value in self._unseen_imports.intersection(values):
            self._unseen_imports.remove(value)
            self._sources[value] = self.sources_of([value]) | self._outside.sources_of_tensor(value)


class _OutsideTorch:
    """The values that have been read out of torch, and the constants that may be made of them.

    While the loss is being computed, any constant may. What is read before that is mostly an
    evaluation or a log, so it counts only where its bytes are found again.
    """

    def __init__(self, start_of_loss: int) -> None:
        self._start_of_loss = start_of_loss
        self._during_loss = 0
        self._excerpts: dict[bytes, int] = {}
        self._pickles: list[tuple[bytes, int]] = []

    def add(self, value: Value, sources: int, serial: int) -> None:
        is_searched = value.continuous or value.dtype is torch.uint8
        if serial > self._start_of_loss or (is_searched and value.stored is None):
            self._during_loss |= sources
        elif value.dtype is torch.uint8:
            self._pickles.append((_bytes_of(value.recorded), sources))
        elif value.continuous:
            for excerpt in _excerpts_of(value.recorded):
                self._excerpts[excerpt] = self._excerpts.get(excerpt, 0) | sources

    def sources_of_tensor(self, value: Value) -> int:
        """Return the sources of a tensor that comes into torch."""
        if self._is_empty or value.stored is None:
            return self._during_loss
        if value.dtype is torch.uint8:
            pickle = _bytes_of(value.recorded)
            found = (sources for excerpt, sources in self._excerpts.items() if excerpt in pickle)
            return reduce(or_, found, self._during_loss)
        excerpts = _excerpts_of(value.recorded) if value.continuous else ()
        return reduce(or_, map(self._sources_of_excerpt, excerpts), 0)

    def sources_of_numbers(self, op: Op) -> int:
        """Return those of an operation's constants. A count has no derivative."""
        numbers = () if self._is_empty else (n for own in constants_of(op) for n in own.numbers)
        excerpts = (_as_pickled(n) for n in numbers if not n.is_integer() and is_no_coincidence(n))
        return reduce(or_, map(self._sources_of_excerpt, excerpts), 0)

    @property
    def _is_empty(self) -> bool:
        return not (self._during_loss or self._excerpts or self._pickles)

    def _sources_of_excerpt(self, excerpt: bytes) -> int:
        found = (sources for pickle, sources in self._pickles if excerpt in pickle)
        return reduce(or_, found, self._during_loss | self._excerpts.get(excerpt, 0))


def _start_of_graph(tape: Tape) -> int:
    """Return the index of the first operation that the backward runs through."""
    differentiated = tape.differentiated()
    for op in tape.live:
        is_in_graph = any(v.in_autograd_graph and v in differentiated for v in op.outputs)
        if is_in_graph and op.kind not in (Kind.WEIGHT, Kind.VIEW):
            return op.index
    return 0


def _excerpts_of(tensor: Tensor) -> Iterator[bytes]:
    """Yield the memory around its largest element that is not whole, and that as a number."""
    if not is_plain(tensor) or not tensor.numel():
        return
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    flat = tensor.permute(by_stride).flatten()
    some = flat[:_ELEMENTS_SEARCHED]
    sizes = Precision.SINGLE.cast(some).abs().nan_to_num(0, 0, 0)
    sizes *= sizes != sizes.round()
    place, length = int(sizes.argmax()), max(_EXCERPT_BYTES // flat.itemsize, 1)
    if not sizes[place]:
        return
    start = max(min(place, len(flat) - length), 0)
    memory = _bytes_of(flat[start : start + length])
    if len(set(memory)) >= _FEWEST_DISTINCT_BYTES:
        yield memory
    yield _as_pickled(flat[place].item().real)


def _as_pickled(number: float) -> bytes:
    return struct.pack(">d", number)


def _bytes_of(tensor: Tensor) -> bytes:
    return tensor.resolve_conj().flatten().cpu().contiguous().view(torch.uint8).numpy().tobytes()
