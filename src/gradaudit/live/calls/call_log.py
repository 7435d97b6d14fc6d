"""Notes, on every step, each call of torch that depends on a weight and lies outside the models.

Those calls are the *loss head*. A function mode sees them, and steps aside for each outermost call
of a model, of compiled code or of a Function, which is noted as a whole. So the log sees what
autograd's graph cannot: a term that joins through ``.data``, or a ``detach`` on one step.
"""

import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, wraps
from itertools import count
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from gradaudit.live.calls.nested import replaced, tensors_in
from gradaudit.live.calls.noted_call import (
    LARGEST_OUTPUT_ALWAYS_KEPT,
    Forward,
    Inputs,
    NotedCall,
    Output,
    Result,
)
from gradaudit.live.gradient_hooks import saving_hook
from gradaudit.live.own_work import OwnWork
from gradaudit.numerics import thresholds
from gradaudit.numerics.random_state import GlobalRandomState, RandomState, devices_in_use
from gradaudit.numerics.tensors import Geometry, flat_tensors, is_plain
from gradaudit.tape.origin import Origin
from gradaudit.tape.record.gradient_switches import GradientSwitches
from gradaudit.torch_api import module_hooks, private
from gradaudit.torch_api.autograd_graph import when_freed
from gradaudit.torch_api.call_settings import CallSettings
from gradaudit.torch_api.call_traits import CallTraits, Effect, call_traits, written_by
from gradaudit.torch_api.function_hooks import FunctionListener, Views, intercepted_functions
from gradaudit.torch_api.patches import Patch, applied

# Work without gradients may be a target network. Past this it is an evaluation, and is forgotten.
_MOST_CALLS_WITHOUT_GRAD, _MOST_BYTES_WITHOUT_GRAD = 4096, 16 * 2**20
_MOST_READS_KEPT = 256
_MOST_SITES_KEPT = 4096
_READ_NUMBERS = (Effect.COPIES_NUMBERS_OUT, Effect.SHARES_MEMORY)

AfterWrite = Callable[[], None] | None


class LoopListener(Protocol):
    """Is told what the user's loop does to tensors outside the models."""

    def before_write(self, tensors: list[Tensor], operation: str) -> AfterWrite:
        """Called before they are written to. What it returns is called afterwards."""

    def before_new_gradient(self, tensor: Tensor) -> AfterWrite:
        """Called before its ``.grad`` is replaced with another tensor."""

    def before_clearing(self, tensor: Tensor) -> None:
        """Called before its ``.grad`` is set to None. The modes are on, so it may use no tensor."""

    def before_new_data(self, tensor: Tensor) -> AfterWrite: ...

    def is_weight(self, tensor: Tensor) -> bool:
        """Return whether it lies in the memory of a watched parameter."""


@dataclass(eq=False)
class _OpenCall:
    """An opaque call that has begun."""

    owner: object  # the module, the Function or the compiled code
    call: NotedCall | None  # None if noting it has failed
    first_node: int
    frame: FrameType | None = None
    own_hook: RemovableHandle | None = None


class CallLog:
    """With ``for_second_calls`` it also keeps Python's and NumPy's random state for each model."""

    def __init__(
        self,
        work: OwnWork,
        listener: LoopListener,
        functions: FunctionListener,
        before_model_call: Callable[[], None],
        for_second_calls: bool,
    ) -> None:
        self.is_on = False
        # These only grow, so that one can tell whether anything of the kind has happened since.
        self.calls_seen = self.memory_shared = 0
        self._work, self._listener, self._functions = work, listener, functions
        self._before_model_call, self._for_second_calls = before_model_call, for_second_calls
        # Told of each outermost call of a model or of compiled code, with its arguments.
        self.on_model_call: Callable[[NotedCall, Any, Any], None] | None = None
        self._mode = _Mode(self)
        self._hooks = module_hooks.ModuleHooks(self._before_module, self._after_module)
        self._interception: ExitStack | None = None
        self._has_compiled_code = self._in_compiled_code = False
        self._resumes = False  # once the compiled code, which has run a backward, returns
        self._thread = threading.get_ident()
        self._open: _OpenCall | None = None
        self._switches = GradientSwitches()
        self._serials = count()
        self._results: dict[int, tuple[weakref.ref[Tensor], Result]] = {}  # by the tensors' ids
        self._last_writes: weakref.WeakKeyDictionary[Any, NotedCall] = weakref.WeakKeyDictionary()
        self._reads: list[NotedCall] = []
        self._constants: dict[Hashable, int] = {}  # a hash of each site's, once a number was read
        self._calls_without_grad = self._bytes_without_grad = 0

    @property
    def is_in_a_model(self) -> bool:
        return self._open is not None

    def turn_on(self) -> None:
        self._resumes = self._in_compiled_code and not self.is_on
        if self.is_on or self._in_compiled_code:
            return
        self.is_on, self._thread = True, threading.get_ident()
        self._hooks.put_on()
        self._intercept_functions()
        private.add_lowest_function_mode(self._mode)

    def turn_off(self) -> None:
        """Stop noting, as for a backward or an update. What was noted is kept."""
        self._resumes = False
        if self.is_on:
            self.is_on = False
            self._hooks.take_off()
            self._forget_open_call()
            self.calls_seen += 1
        private.remove_function_mode(self._mode)  # torch may have put it back since
        if self._has_compiled_code:
            self._stop_intercepting()

    def close(self) -> None:
        self.turn_off()
        self._stop_intercepting()
        self._results.clear()
        self.forget_work_without_gradients()

    def forward_behind(self, roots: Sequence[Tensor]) -> Forward:
        results = [self._result_for(root) or root for root in roots]
        writes = list(self._last_writes.values()) if self._last_writes else ()
        return Forward.behind(results, self._reads, writes)

    def forget_work_without_gradients(self) -> None:
        """Take what is outside autograd's graph for data from now on, as after a step."""
        results = list(self._results.items())
        self._results = {key: entry for key, entry in results if entry[1].call.in_graph}
        if self._last_writes:
            self._last_writes.clear()
        self._reads = []
        self._calls_without_grad = self._bytes_without_grad = 0

    def forget_reads(self) -> None:
        self._reads = []

    # Calls of torch

    def on_call(self, function: Any, traits: CallTraits, args: Any, kwargs: Any) -> Any:
        """Make a call that the mode has met, and note it if it depends on a weight."""
        if not self.is_on or self._open is not None or self._work.is_running:
            return function(*args, **kwargs)
        self.calls_seen += 1
        if private.in_func_transform():
            return function(*args, **kwargs)
        if traits.effect is Effect.SETS_GRADIENT and args[1] is None:
            self._listener.before_clearing(args[0])
            return function(*args)
        call, after_write = self._safely(self._before, function, traits, args, kwargs) or _NOTHING
        result = function(*args, **kwargs)
        if call is not None:
            self._safely(self._after, call, traits, args, kwargs, result)
        if after_write is not None:
            self._work.check(after_write)
        return result

    def _before(
        self, function: Any, traits: CallTraits, args: Any, kwargs: Any
    ) -> tuple[NotedCall | None, AfterWrite]:
        effect, listener = traits.effect, self._listener
        if effect is Effect.SETS_GRADIENT:
            return None, listener.before_new_gradient(args[0])
        if effect is Effect.SWITCHES_GRADIENTS:
            self._switches.note(args[0])
            return _NOTHING
        self.memory_shared += effect is Effect.SHARES_MEMORY
        after_write, written = None, written_by(traits, args, kwargs)
        if effect is Effect.SETS_DATA:
            after_write, written = listener.before_new_data(args[0]), [args[0]]
        elif written:
            after_write = listener.before_write(written, traits.name)
        elif effect is Effect.CHANGES_OBJECT:
            written = [args[0]]
        # A write to a parameter is an update, and no part of a loss.
        if written and (isinstance(written[0], nn.Parameter) or listener.is_weight(written[0])):
            return None, after_write
        operands = flat_tensors((*args, *kwargs.values()) if kwargs else args)
        has_numbers = bool(self._reads) and _holds_floats((*args, *kwargs.values()))
        if not (has_numbers or any(map(self._depends_on_weights, operands))):
            return None, after_write
        if len(written) == 1 and effect is not Effect.CHANGES_OBJECT:
            self._save_before_write(written[0], operands)
        random = _random_state(operands, args, kwargs) if traits.may_draw else None
        call = self._new_call(function, function, args, kwargs, random)
        call.written = bool(written) and "out" not in kwargs
        call.numbers_vary = has_numbers and self._have_numbers_changed(call)
        return call, after_write

    def _after(
        self, call: NotedCall, traits: CallTraits, args: Any, kwargs: Any, result: Any
    ) -> None:
        if traits.effect in _READ_NUMBERS:
            if len(self._reads) < _MOST_READS_KEPT and traits.name != "untyped_storage":
                self._reads.append(call)
            return
        tensors = flat_tensors(written_first(args, kwargs) if call.written else result)
        self._bind(call, tensors)
        if call.written and traits.effect is not Effect.CHANGES_OBJECT:
            for tensor in filter(is_plain, tensors):
                self._last_writes[tensor.untyped_storage()] = call

    def _depends_on_weights(self, tensor: Tensor) -> bool:
        entry = self._results.get(id(tensor))
        return tensor.requires_grad if entry is None else entry[1].call.inputs is not None

    def _result_for(self, tensor: Tensor) -> Result | None:
        entry = self._results.get(id(tensor))
        return None if entry is None or entry[1].call.inputs is None else entry[1]

    def _new_call(
        self, function: Any, identity: object, args: Any, kwargs: Any, random: RandomState | None
    ) -> NotedCall:
        parents: list[NotedCall] = []
        others: list[Tensor] = []

        def refer_to(tensor: Tensor) -> Result | Tensor:
            entry = self._results.get(id(tensor))
            if entry is None or entry[1].call.inputs is None:
                others.append(tensor if entry is None else tensor.detach())
                return others[-1]
            parents.append(entry[1].call)
            if self._last_writes and is_plain(tensor):
                write = self._last_writes.get(tensor.untyped_storage())
                parents.extend([write] if write is not None and write is not parents[-1] else [])
            return entry[1]

        args = tuple([replaced(item, refer_to) for item in args])
        kwargs = {name: replaced(item, refer_to) for name, item in kwargs.items()}
        inputs = Inputs(args, kwargs, parents, others)
        grad_enabled = torch.is_grad_enabled()
        switch = None if grad_enabled else self._switches.turned_off_at
        how = next(self._serials), grad_enabled, switch, CallSettings.now(), random
        return NotedCall(function, identity, inputs, Origin.here(), *how, saving_hook())

    def _bind(self, call: NotedCall, tensors: list[Tensor]) -> None:
        """Remember that these are its results. Integers are decisions, and count as constants."""
        for position, tensor in enumerate(tensors):
            is_weight = tensor.requires_grad and isinstance(tensor, nn.Parameter)
            if (tensor.is_floating_point() or tensor.is_complex()) and not is_weight:
                key = id(tensor)
                forget = partial(self._forget_result, key)
                self._results[key] = weakref.ref(tensor, forget), Result(call, position)
                call.in_graph = call.in_graph or tensor.requires_grad
        if not call.in_graph:
            call.memory = [is_plain(t) and weakref.ref(t.untyped_storage()) for t in tensors]
            self._calls_without_grad += 1
            if self._calls_without_grad > _MOST_CALLS_WITHOUT_GRAD:
                self.forget_work_without_gradients()

    def _forget_result(self, key: int, _: object) -> None:
        self._results.pop(key, None)

    def _save_before_write(self, target: Tensor, operands: list[Tensor]) -> None:
        """Keep what a constant holds before the write, as the result of a call that copies it.

        A large buffer outside autograd's graph is copied only if it is needed, as it is by then.
        """
        if self._result_for(target) or target.requires_grad or not is_plain(target):
            return
        base = private.base_of(target)
        if not self._result_for(base):
            joins_graph = torch.is_grad_enabled() and any(t.requires_grad for t in operands)
            with private.unobserved():
                is_copied = joins_graph or base.numel() <= thresholds.LARGEST_COPIED_CONSTANT
                contents = base.clone() if is_copied else base.detach()
            self._bind(self._new_call(Tensor.clone, Tensor.clone, [contents], {}, None), [base])
        if base is not target:
            where = Geometry.of(target)
            window = base, where.size, where.stride, where.offset - base.storage_offset()
            self._bind(self._new_call(_window, _window, window, {}, None), [target])

    def _have_numbers_changed(self, call: NotedCall) -> bool:
        assert call.inputs is not None
        numbers = private.tree_leaves((call.inputs.args, call.inputs.kwargs))
        now, site = (
            hash(tuple(n for n in numbers if isinstance(n, float))),
            call.origin.instruction(),
        )
        if len(self._constants) >= _MOST_SITES_KEPT:
            self._constants.clear()
        before, self._constants[site] = self._constants.get(site, now), now
        return before != now

    # Opaque calls

    def enter_module(self, module: nn.Module, args: Any, depth: int) -> None:
        """Begin a module's call, from a global pre-hook that runs ``depth`` frames above."""
        if self._may_open() and module_hooks.has_parameters(module):
            kwargs = module_hooks.keyword_arguments(depth)
            opened = self._open_call(module, module, type(module), args, kwargs)
            opened.frame = module_hooks.frame_of_module_call(depth)
            if module_hooks.has_forward_hooks(module):  # they may yet replace its result
                hook = partial(self._after_module, is_own_hook=True)
                opened.own_hook = module.register_forward_hook(hook, always_call=True)

    def _before_module(self, module: nn.Module, args: Any) -> None:
        if self._open is None:
            self.enter_module(module, args, depth=1)

    def _after_module(
        self, module: nn.Module, _: Any, result: Any, is_own_hook: bool = False
    ) -> None:
        opened = self._open
        if opened is None or opened.owner is not module:
            return
        is_last_hook = is_own_hook or opened.own_hook is None
        if is_last_hook and module_hooks.frame_of_module_call(0) is opened.frame:  # it may recurse
            self._close_call(result)

    def open_compiled(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if self.is_on and self._may_open():
            code = getattr(vars(function)["__wrapped__"], "__code__", None)
            self._open_call(_COMPILED, function, code, args, kwargs)

    def enter_compiled(self) -> None:
        """Take everything off, since the compiler would trace it and guard on it."""
        self._has_compiled_code = self._in_compiled_code = True
        self._hooks.take_off()
        self._stop_intercepting()

    def leave_compiled(self, result: Any) -> None:
        self._in_compiled_code = False
        if self._resumes:
            self.turn_on()
        elif self.is_on:
            self._hooks.put_on()
            self._intercept_functions()
            if self._open is not None and self._open.owner is _COMPILED:
                self._close_call(result)

    def function_begins(self, cls: Any, args: tuple[Any, ...], grad_enabled: bool) -> Any:
        if not self.is_on or self._work.is_running or threading.get_ident() != self._thread:
            return None
        opened = None
        if self._may_open():
            opened = self._open_call(cls, cls.apply, private.identity_of_function(cls), args, {})
            if opened.call is not None:
                opened.call.grad_enabled = grad_enabled
        token = self._functions.function_begins(cls, args, grad_enabled)
        return None if opened is None and token is None else (opened, token)

    def views_from_now(self) -> Views:
        return self._functions.views_from_now()

    def function_ends(self, token: Any, result: Any, returned: bool) -> None:
        opened, own = token
        if own is not None:
            self._functions.function_ends(own, result, returned)
        if opened is not None and opened is self._open:
            self._close_call(result)

    def _may_open(self) -> bool:
        is_outermost = self._open is None and private.has_function_mode(self._mode)
        is_ours = is_outermost and self._work.is_users_turn()
        return is_ours and not (private.in_backward() or private.in_func_transform())

    def _open_call(
        self, owner: object, function: Any, identity: object, args: Any, kwargs: Any
    ) -> _OpenCall:
        private.remove_function_mode(self._mode)
        self.calls_seen += 1
        if not isinstance(owner, type):  # a Function is under way by now
            self._before_model_call()
        call = self._safely(self._new_opaque_call, function, identity, args, kwargs)
        if self.on_model_call is not None and call is not None and not isinstance(owner, type):
            self._work.check(self.on_model_call, call, args, kwargs)
        self._open = _OpenCall(owner, call, private.next_sequence())
        return self._open

    def _new_opaque_call(
        self, function: Any, identity: object, args: Any, kwargs: Any
    ) -> NotedCall:
        if self._bytes_without_grad > _MOST_BYTES_WITHOUT_GRAD:
            self.forget_work_without_gradients()
        call = self._new_call(function, identity, args, kwargs, None)
        devices = devices_in_use(())
        call.random = GlobalRandomState(devices) if self._for_second_calls else RandomState(devices)
        return call

    def _close_call(self, result: Any) -> None:
        opened = self._open
        assert opened is not None
        self._forget_open_call()
        if opened.call is not None:
            opened.call.nodes = range(opened.first_node, private.next_sequence())
            self._safely(self._note_outputs, opened.call, result)
        private.add_lowest_function_mode(self._mode)

    def _note_outputs(self, call: NotedCall, result: Any) -> None:
        assert call.inputs is not None
        tensors = tensors_in(result)
        if not any(tensor.requires_grad for tensor in tensors):
            weights = [*call.inputs.others, *(call.module.parameters() if call.module else ())]
            if not (call.inputs.parents or any(weight.requires_grad for weight in weights)):
                return  # a frozen model, on data
        size = sum(t.nbytes for t in filter(is_plain, [*tensors, *call.inputs.others]))
        node = next(filter(None, (tensor.grad_fn for tensor in tensors)), None)
        if node is None:
            self._bytes_without_grad += size
        elif size > LARGEST_OUTPUT_ALWAYS_KEPT:
            when_freed(
                node, partial(_graph_was_dropped, weakref.ref(self), weakref.ref(call), size)
            )
        with private.no_dispatch_modes():
            call.outputs = list(map(Output, tensors))
        self._bind(call, tensors)

    def _forget_open_call(self) -> None:
        if self._open is not None and self._open.own_hook is not None:
            self._open.own_hook.remove()
        self._open = None

    def _intercept_functions(self) -> None:
        if self._interception is None:
            self._interception = ExitStack()
            self._interception.enter_context(intercepted_functions(self))
            self._interception.enter_context(applied({Patch.AS_SUBCLASS: self._noting}))

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method that no function mode sees, so that its calls are noted as others are."""

        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._may_open():
                return method(*args, **kwargs)
            return self.on_call(method, call_traits(method), args, kwargs)

        return call

    def _stop_intercepting(self) -> None:
        if self._interception is not None:
            self._interception.close()
            self._interception = None

    def _safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run our own part of a call. It is lighter than ``OwnWork.check``."""
        start = time.perf_counter()
        try:
            with private.no_function_modes():
                return action(*args)
        except Exception as error:
            self._work.report_failure(error)
            return None
        finally:
            self._work.seconds += time.perf_counter() - start


def _graph_was_dropped(log: weakref.ref[CallLog], noted: weakref.ref[NotedCall], size: int) -> None:
    """Let a call's outputs go with its graph, though a logged number still refers to the call."""
    own, call = log(), noted()
    if own is not None and call is not None and call.inputs is not None:
        with private.no_function_modes():
            for output in call.outputs or ():
                output.loosen()
        own._bytes_without_grad += size


_NOTHING: tuple[NotedCall | None, AfterWrite] = None, None
_COMPILED = object()


class _Mode(TorchFunctionMode):
    def __init__(self, log: CallLog) -> None:
        self._log = log

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = call_traits(func)
        if traits.effect is Effect.NONE:
            return func(*args, **kwargs) if kwargs else func(*args)
        return self._log.on_call(func, traits, args, kwargs or {})


def written_first(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Return the argument that a call in place writes to."""
    return args[0] if args else kwargs.get("tensor")


def _window(base: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    return base.as_strided(size, stride, int(base.storage_offset()) + offset)


def _holds_floats(items: Sequence[Any]) -> bool:
    """Of a list only the first entry is looked at."""
    return any(
        isinstance(item, float) or (isinstance(item, list | tuple) and _holds_floats(item[:1]))
        for item in items
    )


def _random_state(operands: list[Tensor], args: Any, kwargs: Any) -> RandomState:
    # ``isinstance`` would run a check of its metaclass's, in Python, for each argument.
    generators = [a for a in (*args, *kwargs.values()) if issubclass(type(a), torch.Generator)]
    return RandomState(devices_in_use(operands), generators)
