"""Keeps an excerpt of what enters and leaves each module, in the forward and in the backward."""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from gradaudit.comparing.names import without_wrappers
from gradaudit.comparing.sample import MAIN_INPUT, Excerpt, ModuleCall, Place, Role
from gradaudit.numerics.checksums import row_checksums
from gradaudit.numerics.tensors import computable, is_freed, is_plain
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import module_hooks, private
from gradaudit.torch_api.autograd_graph import Edge, Graph

_MOST_ELEMENTS = 2048  # of one tensor
_MOST_CALLS = 2048  # in one step, whose excerpts then take about 64 MB
_MOST_TENSORS = 16  # among one call's arguments, and among its results

NameOf = Callable[[Tensor], str | None]


@dataclass
class _OpenCall:
    module: nn.Module
    call: ModuleCall | None  # None if it is not kept
    edges: dict[Edge, str]  # from which its inputs come, with their labels
    first_node: int


class ModuleTracer:
    """Calls without gradients, as in an evaluation, and those inside a backward are left out."""

    def __init__(self, on_model_call: Callable[[], None] = lambda: None) -> None:
        self.hooks = module_hooks.ModuleHooks(self._before, self._after)
        self._on_model_call, self._thread = on_model_call, threading.get_ident()
        self._open: list[_OpenCall] = []
        self._ended: list[tuple[ModuleCall, list[nn.Module]]] = []  # outermost module first
        self._examples: set[int] = set()
        self._serials = count()

    def take(self, name_of: NameOf) -> tuple[list[ModuleCall], frozenset[int]]:
        """Return the calls so far and the rows that they began with, and start again."""
        ended, examples = self._ended, frozenset(self._examples)
        self._ended, self._examples = [], set()
        names = {root: _module_names(root, name_of) for root in {own[0] for _, own in ended}}
        for call, modules in ended:
            known = names[modules[0]]
            nearest = next(module for module in reversed(modules) if module in known)
            call.name = known[nearest] + ("" if nearest is modules[-1] else f".{call.name}")
        return [call for call, _ in ended], examples

    def enter(self, module: nn.Module, args: Any, depth: int) -> None:
        """Begin a call, from a global pre-hook that runs ``depth`` frames above."""
        if not self._is_watching():
            return
        is_kept = self._open[0].call is not None if self._open else torch.is_grad_enabled()
        call, edges = None, dict[Edge, str]()
        if is_kept and len(self._ended) < _MOST_CALLS:
            kwargs = module_hooks.keyword_arguments(depth)
            self.note_batch(args, kwargs)
            call, edges = self._new_call(module, args, kwargs)
        self._open.append(_OpenCall(module, call, edges, private.next_sequence()))

    def note_batch(self, args: Any, kwargs: Any) -> None:
        """Note the rows that a model or compiled code is given, unless a module is calling it."""
        if self._open or not torch.is_grad_enabled():
            return
        self._on_model_call()
        with private.unobserved():
            first = next((tensor for _, tensor in _tensors_in((args, kwargs))), None)
            if first is not None and not first.requires_grad:
                self._examples.update(row_checksums(first).tolist())

    def _is_watching(self) -> bool:
        is_plain_forward = not (private.in_backward() or private.in_func_transform())
        return is_plain_forward and threading.get_ident() == self._thread

    def _before(self, module: nn.Module, args: Any) -> None:
        self.enter(module, args, depth=1)

    def _new_call(
        self, module: nn.Module, args: Any, kwargs: Any
    ) -> tuple[ModuleCall, dict[Edge, str]]:
        place = Place(Origin.here())
        call = ModuleCall(type(module).__name__, place, not self._open, next(self._serials))
        edges: dict[Edge, str] = {}
        with private.unobserved():
            arguments = {**{f"number {n + 1}": item for n, item in enumerate(args)}, **kwargs}
            for position, (path, tensor) in enumerate(_tensors_in(arguments)):
                label = path if position else MAIN_INPUT
                call.tensors[Role.INPUT, label] = _excerpt(tensor)
                if tensor.grad_fn is not None:
                    edges.setdefault((tensor.grad_fn, tensor.output_nr), label)
        return call, edges

    def _after(self, module: nn.Module, _: Any, result: Any) -> None:
        if not (self._open and self._open[-1].module is module and self._is_watching()):
            return
        modules, opened = [each.module for each in self._open], self._open.pop()
        if (call := opened.call) is None:
            return
        roots = []
        with private.unobserved():
            for label, tensor in _tensors_in(result):
                call.tensors[Role.OUTPUT, label] = _excerpt(tensor)
                if tensor.grad_fn is not None:
                    roots.append((tensor.grad_fn, tensor.output_nr))
                    slot = Role.OUTPUT_GRADIENT, label
                    tensor.grad_fn.register_prehook(partial(_arrives, call, slot, tensor.output_nr))
        _hook_nodes_that_read_inputs(opened, call, roots)
        self._ended.append((call, modules))


def _hook_nodes_that_read_inputs(opened: _OpenCall, call: ModuleCall, roots: list[Edge]) -> None:
    """A hook on the input itself would also see what its other readers send."""

    def is_older(node: Any, _: int = 0) -> bool:
        return private.node_sequence(node) < opened.first_node

    own = [root for root in roots if not is_older(root[0])] if opened.edges else []
    for node in Graph(own, ends_at=is_older).nodes:
        for position, edge in enumerate(node.next_functions):
            if (label := opened.edges.get(edge)) is not None:  # type: ignore[arg-type]
                node.register_hook(partial(_arrives, call, (Role.INPUT_GRADIENT, label), position))


def _arrives(
    call: ModuleCall, slot: tuple[Role, str], position: int, gradients: Any, _: Any = None
) -> None:
    gradient = gradients[position]
    with private.unobserved():
        if gradient is not None and _is_readable(gradient):
            new, old = _excerpt(gradient), call.tensors.get(slot)
            adds = old is not None and old.shape == new.shape
            call.tensors[slot] = (
                new._replace(values=old.values + new.values) if old and adds else new
            )


def _tensors_in(item: object) -> Iterator[tuple[str, Tensor]]:
    leaves = private.leaves_with_paths(item)
    tensors = [(path, leaf) for path, leaf in leaves if isinstance(leaf, Tensor)]
    for path, tensor in tensors[:_MOST_TENSORS]:
        if _is_readable(tensor):
            yield path.removeprefix("['").replace("']", "", 1), tensor


def _is_readable(tensor: Tensor) -> bool:
    return is_plain(tensor) and not (tensor.is_meta or is_freed(tensor)) and tensor.numel() > 0


def _excerpt(tensor: Tensor) -> Excerpt:
    """The spacing shares no factor with any size, or it would miss whole columns."""
    spacings = count(math.ceil(tensor.numel() / _MOST_ELEMENTS))
    spacing = next(each for each in spacings if math.gcd(each, tensor.numel()) == 1)
    values = computable(tensor.detach().flatten()[::spacing]).to("cpu", copy=True)
    return Excerpt(tuple(tensor.shape), values, tensor.requires_grad)


def _module_names(root: nn.Module, name_of: NameOf) -> dict[nn.Module, str]:
    """Name an outermost module and those in it, in the way that their weights are named."""
    added, removed = type(root).__name__ + ".", ""
    for local, parameter in root.named_parameters():
        if (known := name_of(parameter)) is not None:
            known, local = without_wrappers(known), without_wrappers(local)
            if f".{known}".endswith(f".{local}"):
                added = known.removesuffix(local)
            elif local.endswith(f".{known}"):
                added, removed = "", local.removesuffix(known)
            break
    names = {
        module: (added + f"{without_wrappers(local)}.".removeprefix(removed)).strip(".")
        for local, module in root.named_modules()
    }
    return {module: name or "the model" for module, name in names.items()}
