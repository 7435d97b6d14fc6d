"""Records the first steps of the program that runs in this process, and then halts it.

Its patches are never taken off, since the process is ended from outside.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.comparing.chance import DrawLog, generator_states
from gradaudit.comparing.launch import Launch
from gradaudit.comparing.module_calls import ModuleTracer
from gradaudit.comparing.rerounding import Rerounding
from gradaudit.comparing.sample import Jitter, Place, Quantity
from gradaudit.comparing.step_files import RankRecord, StepEntry
from gradaudit.comparing.update_recorder import UpdateRecorder
from gradaudit.live.backward_hook import after_each_call, uncompiled
from gradaudit.live.tracked import numbers_of
from gradaudit.numerics.tensors import flat_tensors
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import describe_failure
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import compiler, distributed, private, scalers, training_hooks
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.torch_api.optimizers import parameters_of
from gradaudit.torch_api.patches import Patch, applied

_SECONDS_BETWEEN_LOOKS = 0.05
# Without a step. Past these a program is given up, or it would run to its end.
_MOST_BACKWARDS, _MOST_BACKWARDS_WITHOUT_OPTIMIZER = 4096, 64
_MOST_OVERFLOWS = 64


class StepRecorder:
    def __init__(
        self, launch: Launch, first_optimizer: Optimizer | None, has_trained: bool
    ) -> None:
        self._launch, self._record = launch, RankRecord()
        self._updates, self._draws = UpdateRecorder(launch), DrawLog()
        self.tracer = ModuleTracer(self._forward_begins)
        self._optimizers = weakref.WeakSet(filter(None, [first_optimizer]))
        self._stepping: list[Optimizer] = []  # outermost first
        self._open_step: int | None = None  # once its gradients are stored
        self._pending = StepEntry()  # what has happened since the last step
        self._overflows, self._backwards = 0, int(has_trained)
        self._process: int | None = None  # in which a thread waits for the launch's end
        self._draws.step, self._draws.makes_data = 0, True
        self._mode = launch.jitter and Rerounding(Jitter(*launch.jitter), self._draws.note)
        self._installed = ExitStack()

    def install(self) -> None:
        self._follow_the_launch()
        patches = {
            Patch.AUTOGRAD_BACKWARD: self._around_backward,
            Patch.OPTIMIZER_INIT: after_each_call(lambda new, _: self._optimizers.add(new)),
            Patch.BEFORE_ANY_STEP: uncompiled(self._step_begins),
            Patch.AFTER_ANY_STEP: uncompiled(self._step_ends),
            Patch.SCALER_SCALE: after_each_call(self._mark_scale),
            Patch.SCALER_STEP: self._around_scalers_step,
            Patch.GLOBAL_HOOK_WARNING: None,
            **training_hooks.clipping_patch(self._note_norm),
            **training_hooks.compiled_call_patches(self._enter_compiled, self._leave_compiled),
        }
        self._installed.enter_context(applied(patches))
        if self._launch.is_eager:
            self._installed.enter_context(compiler.eagerly())
        if self._mode:
            self._installed.enter_context(private.beneath_other_modes(self._mode, None))
        self.tracer.hooks.put_on()

    # The forward and the backward

    def _forward_begins(self) -> None:
        self._draws.makes_data = False

    def _enter_compiled(self, _: object, args: Any, kwargs: Any) -> None:
        self._record.has_compiled_code = True
        if not self._launch.is_eager:  # the compiler would trace our hooks
            self.tracer.hooks.take_off()
            self.tracer.note_batch(args, kwargs)

    def _leave_compiled(self, _: object) -> None:
        self.tracer.hooks.put_on()

    def _around_backward(self, original: Callable[..., None]) -> Callable[..., None]:
        @wraps(original)
        def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
            if not private.in_backward() and self._open_step is None:
                with self._own_work():
                    self._note_loss(flat_tensors(tensors), flat_tensors(grad_tensors))
            original(tensors, grad_tensors, *args, **kwargs)
            self._draws.makes_data = not private.in_backward()

        return uncompiled(backward)

    def _note_loss(self, roots: list[Tensor], seeds: list[Tensor]) -> None:
        self._pending.places.setdefault((Quantity.LOSS, ""), Place(Origin.here()))
        if len(roots) == 1 and roots[0].numel() == 1 and roots[0].is_floating_point():
            loss = distributed.whole_tensor(roots[0]).reshape(()).to("cpu", copy=True)
            scale = scalers.loss_scale_in(Graph.behind(roots))
            factor = (float(seeds[0]) if seeds else 1.0) / (1.0 if scale is None else float(scale))
            self._pending.losses.append(loss * factor)
        self._backwards += 1
        most = _MOST_BACKWARDS if self._optimizers else _MOST_BACKWARDS_WITHOUT_OPTIMIZER
        if self._backwards > most:
            self._halt(f"no optimizer stepped in {most:,} backward calls")

    def _note_norm(self, call: training_hooks.ClipCall) -> None:
        if call.total_norm is not None and self._open_step is None:
            with self._own_work():
                self._pending.norms.append(distributed.whole_tensor(call.total_norm).cpu().clone())

    # A gradient scaler

    def _mark_scale(self, scaler: Any, scaled: Any) -> None:
        if scaler.is_enabled():
            with self._own_work():
                scalers.mark_loss_scale(scaler, flat_tensors(scaled))

    def _around_scalers_step(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            result = original(scaler, optimizer, *args, **kwargs)
            with self._own_work():
                if scaler.is_enabled() and scalers.found_overflow(scaler, optimizer):
                    self._forget_skipped_step()
            return result

        return uncompiled(step)

    def _forget_skipped_step(self) -> None:
        self._overflows += 1
        self._pending = StepEntry()
        self.tracer.take(self._updates.name_of)
        if self._overflows > _MOST_OVERFLOWS:
            self._halt("its gradient scaler skips every step")

    # A step

    def _step_begins(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._stepping.append(optimizer)
        if len(self._stepping) > 1:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._gradients_are_final(optimizer)
            return None

        def observed_closure(*closure_args: Any, **closure_kwargs: Any) -> Any:
            result = closure(*closure_args, **closure_kwargs)
            if self._open_step is None:  # L-BFGS calls it again, at other weights
                self._gradients_are_final(optimizer)
            return result

        if len(args) > 1:
            return (args[0], observed_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": observed_closure}

    def _gradients_are_final(self, optimizer: Optimizer) -> None:
        with self._own_work():
            if not self._is_a_step(optimizer):
                return
            if private.in_backward():
                self._halt("its optimizer steps inside backward")
            if (step := self._updates.steps_taken(optimizer)) >= self._launch.steps:
                self._halt()
            if step == len(self._record.steps):
                first = StepEntry(generators=generator_states(), overflows=self._overflows)
                self._record.steps.append(first)
            self._open_step, entry = step, self._record.steps[step]
            self._updates.store_weights(optimizer, entry, step)
            self._updates.store_gradients(optimizer, entry, step)
            self._add_pending_to(entry, optimizer)

    def _is_a_step(self, optimizer: Optimizer) -> bool:
        """A fused optimizer may skip by itself, and a library may call one only for its state."""
        gradients = [weight.grad for weight in parameters_of(optimizer) if weight.grad is not None]
        if not gradients or float(getattr(optimizer, "found_inf", 0)):
            return False
        has_trained = bool(self._backwards or self._record.steps)
        return has_trained or any(numbers_of(gradient).any() for gradient in gradients)

    def _add_pending_to(self, entry: StepEntry, optimizer: Optimizer) -> None:
        pending, self._pending, self._backwards = self._pending, StepEntry(), 0
        calls, examples = self.tracer.take(self._updates.name_of)
        entry.calls += calls
        entry.examples |= examples
        entry.losses += pending.losses
        entry.norms += pending.norms
        for place in pending.places.values():
            self._add_place(entry, Quantity.LOSS, place, optimizer)

    def _add_place(
        self, entry: StepEntry, quantity: Quantity, place: Place, optimizer: Optimizer
    ) -> None:
        for name in ("", *filter(None, map(self._updates.name_of, parameters_of(optimizer)))):
            entry.places.setdefault((quantity, name), place)

    def _step_ends(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepping.pop()
        if self._stepping or (step := self._open_step) is None:
            return
        with self._own_work():
            entry, self._open_step = self._record.steps[step], None
            self._add_place(entry, Quantity.UPDATE, Place(Origin.here()), optimizer)
            self._updates.store_update(optimizer, entry, step)
            self.tracer.take(self._updates.name_of)  # the later calls of a closure
            self._draws.step = step + 1
            counts = [self._updates.steps_taken(each) for each in (optimizer, *self._optimizers)]
            if min(counts) >= self._launch.steps:
                self._halt()
            self._write()

    # The end

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        try:
            with private.unobserved():
                yield
        except Exception as error:
            self._halt(describe_failure(error))

    def _write(self) -> None:
        self._follow_the_launch()
        record = self._record
        record.rank, record.ranks = distributed.rank(), distributed.world_size()
        record.draws, record.rounding = (
            self._draws.draws,
            self._mode.rounding if self._mode else 0.0,
        )
        record.never_stepped = [n for o in self._optimizers for n in self._updates.never_stepped(o)]
        record.frozen = record.frozen or self._updates.frozen_weights()
        record.write(self._launch)

    def _halt(self, obstacle: str | None = None) -> NoReturn:
        """Wait to be ended. To leave by itself would run the program's own code for its end."""
        rank, ranks = distributed.rank(), distributed.world_size()
        if obstacle is None:
            self._write()
        else:
            with suppress(OSError, UsageError):  # the disk may be what has failed
                RankRecord(rank, ranks, obstacle=obstacle).write(self._launch)
        on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) if ranks > 1 else 1
        self._launch.mark_done(rank, 1 if obstacle else on_this_machine)
        self._exit_with_the_launch()

    def _follow_the_launch(self) -> None:
        """A launcher may put its workers beyond the reach of the signal that ends it."""
        if self._process != os.getpid():
            self._process = os.getpid()
            threading.Thread(target=self._exit_with_the_launch, daemon=True).start()

    def _exit_with_the_launch(self) -> NoReturn:
        while not self._launch.has_ended:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        os._exit(1)
