"""Hooks that keep the gradient which the user's backward delivers to each value."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.hooks import RemovableHandle

from gradaudit.numerics.tensors import computable, dense, is_dense_block, is_plain
from gradaudit.tape.flags import AnyFlag
from gradaudit.tape.graph import FunctionCall, Kind, Value, differentiating_call
from gradaudit.tape.memory.handles import StoredTensor
from gradaudit.tape.record.view import TapeView
from gradaudit.torch_api import distributed, private
from gradaudit.torch_api.patches import Patch, applied

Gradients = Sequence[Tensor | None]
Copies = list[StoredTensor | None]


class BackwardObserver:
    """Observes one backward. ``safely(action, *args)`` keeps our failures out of that backward."""

    def __init__(
        self,
        view: TapeView,
        safely: Callable[..., object],
        doubts: AnyFlag | None,
        is_on_ranks: bool,
    ) -> None:
        self._view, self._safely = view, safely
        self._doubts, self._is_on_ranks = doubts, is_on_ranks
        # The Functions whose backward is running, each with copies of what it was given.
        self._running: list[tuple[FunctionCall, Copies]] = []
        # Autograd hands one buffer to several branches, as to both sides of an addition.
        self._sharing: dict[StorageWeakRef, list[Value]] = {}
        # Gradients that are kept without a copy, with their versions. None while all are copied.
        self._uncopied: list[tuple[StoredTensor, int]] | None = None
        self._messages = 0  # the sends and receives of this backward
        self._collectives = self._collectives_started()  # when a gradient last arrived
        self._collectives_before: dict[FunctionCall, int] = {}

    @property
    def running_backward(self) -> FunctionCall | None:
        return self._running[-1][0] if self._running else None

    def attach(self, stack: ExitStack, hook_weights: Callable[[Tensor], bool]) -> None:
        self._add_hooks(stack, hook_weights)
        if self._is_on_ranks:
            posts = (Patch.GROUP_SEND, Patch.GROUP_RECEIVE)
            stack.enter_context(applied(dict.fromkeys(posts, self._counted)))

    def _add_hooks(self, stack: ExitStack, hook_weights: Callable[[Tensor], bool]) -> None:
        view = self._view
        hooks: list[RemovableHandle] = []
        stack.callback(_remove_all, hooks)
        doubts = self._doubts
        if doubts is not None and self._is_all_built_in():
            # Autograd writes into no gradient that another holds. If a hook on a node does, the
            # doubt has the loss recorded again, with copies.
            self._uncopied = []
            stack.callback(lambda: doubts.add(self._any_uncopied_was_written()))
        for (node, index), value in view.edges.items():
            wanted = value.in_autograd_graph and not value.grad_observed
            if wanted and self._receives_it_all(value) and _can_run(node):
                value.grad_observed = True
                hooks.append(node.register_prehook(partial(self._arrives, value, index)))
        for tensor, value in view.parameters.values():
            value.grad_observed = value.name not in view.tape.unrecorded
            if hook_weights(tensor) and tensor.requires_grad:
                accumulator = _accumulator_of(tensor)
                stack.callback(lambda node: None, accumulator)  # it lives only while held
                hooks.append(accumulator.register_prehook(partial(self._arrives, value, 0)))
        for node, (call, inputs) in view.function_nodes.items():
            if not _can_run(node):
                continue
            for value in call.inputs:
                value.grad_observed = True
            hooks.append(node.register_prehook(partial(self._function_begins, call)))
            hooks.append(node.register_hook(partial(self._function_ends, call, inputs)))

    def _is_all_built_in(self) -> bool:
        """Whether the backward runs none of the user's code, as far as can be seen."""
        view = self._view
        values = (*view.edges.values(), *view.tape.weights.values())
        has_hooks = any(value.hook is not None for value in values)
        return not (has_hooks or view.function_nodes or self._is_on_ranks)

    def _any_uncopied_was_written(self) -> bool:
        return any(
            not stored.is_spilled and private.version(stored.load()) != version
            for stored, version in self._uncopied or ()
        )

    def _receives_it_all(self, value: Value) -> bool:
        """Whether the gradient at a value's node stands for all of its uses on the tape."""
        op, view = value.op, self._view
        if op is None or op.kind is Kind.VIEW or value in view.compiled_outputs:
            return False
        if value in view.shared_casts:
            return False
        if op.kind is not Kind.EXIT and differentiating_call(op) is not None:
            return False  # a graph built inside a Function's forward, which backward may not use
        place = view.memory.get(value)
        return place is None or not place[0].written_through_view

    def _is_own_work_of_a_backward(self) -> bool:
        """A backward may call ``autograd.grad`` on the graph, which delivers nothing by itself."""
        return bool(self._running) and private.in_autograd_grad()

    def _arrives(self, value: Value, index: int, gradients: Gradients) -> None:
        if self._is_own_work_of_a_backward():
            return
        if self._is_on_ranks:
            earlier, self._collectives = self._collectives, self._collectives_started()
            if value.hook is not None and earlier != self._collectives:
                self._view.tape.crossed.add(value)
        self._safely(self._keep, value, gradients[index])

    def _safely_unobserved(self, action: Callable[..., object], *args: object) -> None:
        with private.unobserved():
            self._safely(action, *args)

    def _collectives_started(self) -> int:
        if not self._is_on_ranks:
            return 0
        return distributed.collectives_started() + self._messages

    def _counted(self, original: Callable[..., object]) -> Callable[..., object]:
        def post(*args: object, **kwargs: object) -> object:
            self._messages += 1
            return original(*args, **kwargs)

        return post

    def _function_begins(self, call: FunctionCall, grad_outputs: Gradients) -> None:
        copies: Copies = []
        copy = self._view.tape.store.budget.copy
        parts = (g if g is None else copy(distributed.finished_inner(g)) for g in grad_outputs)
        self._safely_unobserved(copies.extend, parts)
        self._collectives_before[call] = self._collectives_started()
        self._running.append((call, copies))

    def _function_ends(
        self,
        call: FunctionCall,
        inputs: list[Value | None],
        grad_inputs: Gradients,
        grad_outputs: Gradients,
    ) -> None:
        position = max(n for n, (running, _) in enumerate(self._running) if running is call)
        _, copies = self._running.pop(position)  # other devices' threads may have begun since
        if self._is_own_work_of_a_backward():
            return
        if self._collectives_started() != self._collectives_before[call]:
            self._view.tape.crossed.update(call.inputs)
            self._view.tape.communicating.add(call)
        self._safely_unobserved(self._note_overwrites, call, copies, grad_outputs)
        for value, gradient in zip(inputs, grad_inputs, strict=False):
            if value is not None:
                self._safely(self._keep, value, gradient)

    def _note_overwrites(self, call: FunctionCall, before: Copies, after: Gradients) -> None:
        for old, new in zip(before, after, strict=True):
            if old is not None and new is not None and is_plain(new) and not old.matches(new):
                call.overwrites_grad_output = True
                for value in self._sharing.get(StorageWeakRef(new.untyped_storage()), ()):
                    value.grad_overwritten_by = call

    def _keep(self, value: Value, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if self._needs_no_copy(value, gradient):
            self._keep_uncopied(value, gradient)  # it runs no operator, so there is none to hide
            return
        with private.unobserved():
            own = self._own_part(value, gradient) if self._is_on_ranks else gradient
            if own is not None:
                self._add(value, own)

    def _add(self, value: Value, gradient: Tensor) -> None:
        store, earlier = self._view.tape.store, value.stored_grad
        if self._view.function_nodes and is_plain(gradient):
            self._sharing.setdefault(StorageWeakRef(gradient.untyped_storage()), []).append(value)
        gradient = computable(dense(gradient))
        if self._needs_no_copy(value, gradient):
            self._keep_uncopied(value, gradient)
        elif earlier is None:
            value.stored_grad = store.copy(gradient)
        else:
            with store.budget.workspace():
                value.stored_grad = store.keep(earlier.load() + gradient)
            earlier.free()

    def _needs_no_copy(self, value: Value, gradient: Tensor) -> bool:
        is_first = self._uncopied is not None and value.stored_grad is None
        return is_first and gradient.itemsize > 1 and is_dense_block(gradient)  # float8 is widened

    def _keep_uncopied(self, value: Value, gradient: Tensor) -> None:
        assert self._uncopied is not None
        value.stored_grad = self._view.tape.store.keep(gradient)
        self._uncopied.append((value.stored_grad, private.version(gradient)))

    def _own_part(self, value: Value, gradient: Tensor) -> Tensor | None:
        """DTensor may spread a gradient over the ranks otherwise than its value."""
        tape, part = self._view.tape, distributed.finished_inner(gradient)
        source = value.op.inputs[0] if value.op and value.op.kind is Kind.ENTER else value
        if distributed.placements_of(gradient) != tape.placements.get(source):
            tape.crossed.add(value)
        if part.shape == value.shape:
            return part
        value.forget_gradient()
        return None


def _accumulator_of(leaf: Tensor) -> Node:
    """torch finds it through a view, and a sparse tensor has none."""
    if leaf.layout is torch.strided:
        return get_gradient_edge(leaf).node
    with private.unobserved(), private.with_gradients():
        node, _ = get_gradient_edge(leaf.clone()).node.next_functions[0]
    assert node is not None
    return node


def _remove_all(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


def _can_run(node: Node) -> bool:
    return private.function_class_of(node) is None or private.is_alive(node)
