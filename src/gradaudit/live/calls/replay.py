"""Makes the noted calls of a forward again, under a recording, so that it can be audited after all.

``SecondCall`` calls the models too. ``HeadReplay`` runs only torch's own calls, from the outputs
that the models gave, so none of the user's code runs again.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.live.calls.call_log import written_first
from gradaudit.live.calls.nested import replaced, tensors_in
from gradaudit.live.calls.noted_call import Forward, Inputs, NotedCall, Result
from gradaudit.live.inventory import Inventory
from gradaudit.live.tracked import Tracked
from gradaudit.numerics.random_pool import draw
from gradaudit.numerics.tensors import flat_tensors, is_plain
from gradaudit.report.unchecked import UncheckedError
from gradaudit.tape.origin import as_if_at
from gradaudit.tape.record.builder import TapeBuilder
from gradaudit.torch_api import private
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.call_traits import call_traits
from gradaudit.torch_api.interrupts import call_interruptibly

_SIDE_CHANNEL = "the loss uses a tensor that a model has stored, and not returned"


class Replay:
    """Runs the calls in their order. Each result stands where the first one stood."""

    def __init__(self, forward: Forward, inventory: Inventory) -> None:
        self.forward, self._inventory = forward, inventory
        self._calls = forward.with_reads()
        self._results: dict[NotedCall, list[Tensor]] = {}

    def name_of(self, tensor: Tensor) -> str | None:
        """Return the name that a tensor has as a weight of the tape, if it is one."""
        return self._inventory.name_of(tensor)

    def run(self, builder: TapeBuilder) -> list[Tensor]:
        """Make the calls while ``builder`` records them, and return the roots."""
        for call, inputs in self._calls.items():
            args, kwargs = (self._with_results(part) for part in (inputs.args, inputs.kwargs))
            with ExitStack() as stack:
                stack.enter_context(call.random.revisited() if call.random else nullcontext())
                stack.enter_context(call.settings.entered())
                stack.enter_context(torch.set_grad_enabled(call.grad_enabled))
                builder.switches.turned_off_at = call.grad_switch
                results = as_if_at(call.origin, self._make, call, args, kwargs)
            self._results[call] = results
            _identify_memory(results, call, builder)
        return list(map(self._operand, self.forward.roots))

    def models_called(self) -> list[nn.Module]:
        """Return the modules whose state the replay may change."""
        return []

    def release(self) -> None:
        self._results.clear()

    def _make(self, call: NotedCall, args: Any, kwargs: Any) -> list[Tensor]:
        result = call_interruptibly(call.function, *args, **kwargs)
        if call.is_opaque:
            with private.no_function_modes():
                return tensors_in(result)
        return flat_tensors(written_first(args, kwargs) if call.written else result)

    def _with_results(self, arguments: Any) -> Any:
        if isinstance(arguments, tuple):  # each has its own budget of containers, as when noted
            return [replaced(item, self._operand, (Result, Tensor)) for item in arguments]
        return replaced(dict(arguments), self._operand, (Result, Tensor))

    def _operand(self, item: Result | Tensor) -> Tensor:
        if isinstance(item, Tensor):
            return self._other_operand(item)
        if item.call not in self._results:
            raise UncheckedError("a part of the loss has had its own backward already")
        return self._results[item.call][item.position]

    def _other_operand(self, tensor: Tensor) -> Tensor:
        """Return what stands for a tensor that no noted call gave."""
        raise NotImplementedError


class SecondCall(Replay):
    """``stand_ins`` are the tensors that the models hold for now, by the ids of their own."""

    def __init__(
        self, forward: Forward, inventory: Inventory, stand_ins: Mapping[int, Tensor]
    ) -> None:
        super().__init__(forward, inventory)
        self._stand_ins = dict(stand_ins)
        self._names = {
            id(stand_ins[p.key]): p.name for p in inventory.tracked if p.key in stand_ins
        }

    def name_of(self, tensor: Tensor) -> str | None:
        if self._names:
            return self._names.get(id(tensor))
        return super().name_of(tensor)

    def models_called(self) -> list[nn.Module]:
        return list(dict.fromkeys([*self.forward.modules, *self._inventory.models]))

    def stand_in_for(self, leaf: Any) -> Any:
        return self._stand_ins.get(id(leaf), leaf)

    def _other_operand(self, tensor: Tensor) -> Tensor:
        with private.no_function_modes():
            if tensor.grad_fn is not None:
                raise UncheckedError(_SIDE_CHANNEL)
        return self._stand_ins.get(id(tensor), tensor)


class HeadReplay(Replay):
    """Each output of an opaque call becomes a weight of its own, in place of those behind it.

    What such a call is given becomes a further root, since its gradient is not known. ``meant``
    names the weights that the loss should move; None means all.
    """

    def __init__(
        self, forward: Forward, inventory: Inventory, meant: Collection[str] | None
    ) -> None:
        super().__init__(forward, inventory)
        self.stand_ins: dict[str, list[Tracked]] = {}  # the weights behind each name
        self.inner_roots: list[Tensor] = []
        self._constants: set[Result] = set()  # outputs that came without a gradient
        self._has_side_channel = False
        self._meant = meant
        self._leaves: dict[int, Tensor] = {}  # by the ids of the tensors that they stand for
        self._names: dict[int, str] = {}
        self._behind: dict[NotedCall, dict[Tracked, None]] = {}
        for call, inputs in self._calls.items():
            self._behind[call] = self._weights_behind(call, inputs)

    def name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(id(tensor))

    def leaves_out_a_part_of(self, calls: Iterable[NotedCall]) -> bool:
        """Return whether these use a tensor that a model may have cut from the graph, or stored."""
        operands: list[Result] = []
        for call in calls:
            replaced(self._calls[call][:2], operands.append, Result)
        return self._has_side_channel or not self._constants.isdisjoint(operands)

    def inner_seeds(self) -> list[Tensor]:
        roots = enumerate(self.inner_roots)
        return [(draw(root, n) / max(root.numel(), 1)).to(root.dtype) for n, root in roots]

    def _make(self, call: NotedCall, args: Any, kwargs: Any) -> list[Tensor]:
        if not call.is_opaque:
            is_hook = call_traits(call.function).name == "register_hook"  # which is the user's code
            return [args[0]] if is_hook else super()._make(call, args, kwargs)
        with private.unobserved():
            kept = [(output.contents(), output.in_graph) for output in call.outputs or ()]
        outputs = [(value, in_graph) for value, in_graph in kept if value is not None]
        if call.outputs is None or len(outputs) < len(kept):
            raise UncheckedError("a model's output has not been kept")
        if call in self.forward.calls:
            inputs: list[Result] = []
            replaced(self._calls[call][:2], inputs.append, Result)
            self.inner_roots += [self._operand(item).clone() for item in inputs]
        return [self._output(call, n, *output) for n, output in enumerate(outputs)]

    def _output(self, call: NotedCall, position: int, value: Tensor, in_graph: bool) -> Tensor:
        """Return a copy of an output. Without gradients, making that copy is the break."""
        if not (value.is_floating_point() or value.is_complex()):
            return value.clone()
        if call.grad_enabled and not in_graph:
            self._constants.add(Result(call, position))
            return value.clone()
        return self._leaf_for(value, list(self._behind[call])).clone()

    def _other_operand(self, tensor: Tensor) -> Tensor:
        with private.no_function_modes():
            if not tensor.requires_grad:
                return tensor
            is_leaf = tensor.grad_fn is None
            weights = self._tracked([tensor] if is_leaf else Graph.behind([tensor]).leaves)
        self._has_side_channel |= not is_leaf
        leaf = self._leaf_for(tensor, weights, weights[0].name if is_leaf and weights else None)
        return leaf if is_leaf else leaf.clone()

    def _leaf_for(self, tensor: Tensor, weights: list[Tracked], name: str | None = None) -> Tensor:
        """An output that also depends on other optimizers' weights may be theirs alone."""
        if id(tensor) not in self._leaves:
            with private.unobserved():
                leaf = self._leaves[id(tensor)] = tensor.detach().requires_grad_()
            if weights and (self._meant is None or all(p.name in self._meant for p in weights)):
                self._names[id(leaf)] = name or f"<output {len(self.stand_ins)}>"
                if name is None:
                    self.stand_ins[self._names[id(leaf)]] = weights
        return self._leaves[id(tensor)]

    def _weights_behind(self, call: NotedCall, inputs: Inputs) -> dict[Tracked, None]:
        own = self._tracked([*inputs.others, *(call.module.parameters() if call.module else ())])
        if call.is_opaque and own:
            return dict.fromkeys(own)
        earlier = (p for parent in inputs.parents for p in self._behind.get(parent, ()))
        return dict.fromkeys([*own, *earlier])

    def _tracked(self, tensors: list[Tensor]) -> list[Tracked]:
        found: Callable[[Tensor], Tracked | None] = self._inventory.get
        return [p for p in map(found, tensors) if p is not None and p.tensor.requires_grad]


def _identify_memory(results: list[Tensor], call: NotedCall, builder: TapeBuilder) -> None:
    """Let the tape know each result by the memory of the first, in which a rollout is stored."""
    with private.unobserved():
        for tensor, memory in zip(results, call.memory, strict=False):
            if memory and is_plain(tensor):
                builder.aliasing.storage(tensor).identity = memory
