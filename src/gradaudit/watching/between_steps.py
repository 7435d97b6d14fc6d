"""What a loop does besides backward and step: scaling, clipping, saving, loading, and marks."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gradaudit.numerics import thresholds
from gradaudit.numerics.tensors import flat_tensors
from gradaudit.report.intent import Mark
from gradaudit.tape.origin import Origin
from gradaudit.torch_api import private
from gradaudit.torch_api.optimizers import present_scale, steps_taken
from gradaudit.torch_api.training_hooks import ClipCall
from gradaudit.watching.events import Unscaled
from gradaudit.watching.loop import Loop

_SCALE = "gradaudit.scale"  # a key in the metadata of autograd's node


class BetweenSteps:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._observers = loop, loop.observers

    def scaled(self, scaler: Any, result: Any) -> None:
        with self._loop.work.checks():
            if (scale := present_scale(scaler)) is not None:
                for node in filter(None, (tensor.grad_fn for tensor in flat_tensors(result))):
                    metadata: Any = node.metadata
                    metadata[_SCALE] = scale

    def unscaling(self, optimizer: Any) -> None:
        with self._loop.work.checks():
            for phase in self._loop.phases.behind(optimizer):
                self._observers.gradients.settle(phase.parameters)

    def unscaled(self, optimizer: Any) -> None:
        with self._loop.work.checks():
            for phase in self._loop.phases.behind(optimizer):
                self._observers.gradients.accept(phase.parameters)
                self._loop.phases.tell(Unscaled(dict.fromkeys(phase.parameters)))

    def clipping(self, call: ClipCall) -> None:
        if not self._observers.following or private.in_backward():
            return
        with self._loop.work.checks():
            clipped = set(map(id, call.gradients))
            parameters = [p for p in self._loop.inventory.tracked if id(p.tensor.grad) in clipped]
            if parameters:
                self._observers.gradients.clipping(call, parameters)

    def state_saved(self, optimizer: Any) -> None:
        with self._loop.work.checks():
            if (phase := self._loop.phases.get(optimizer)) is not None:
                self._observers.checkpoints.saved(phase)

    def state_loaded(self, optimizer: Any) -> None:
        loop = self._loop
        with loop.work.checks():
            if (phase := loop.phases.get(optimizer)) is None:
                return
            self._observers.checkpoints.loaded(phase)
            self._observers.state.drop(phase)
            # A distributed checkpoint has by now written the weights in place.
            self._observers.weights.drop_copies(phase.parameters)
            if any(optimizer.state.values()):
                loop.phases.resume_at(steps_taken(optimizer) or loop.earlier_steps)
        if not loop.phases.steps:
            loop.plan_again()

    def weights_loaded(self, module: nn.Module) -> None:
        loop = self._loop
        with loop.work.checks():
            loaded = [p for p in map(loop.inventory.get, module.parameters()) if p is not None]
            self._observers.weights.drop_copies(loaded)
            if any(parameter.ever_stepped for parameter in loaded):
                where = Origin.here().at_line()
                loop.log.note(f"the weights that load_state_dict() brings{where} were trusted")

    def ran_out_of_batches(self) -> None:
        loop = self._loop
        loop.recorder.turn_off()
        with loop.work.checks():
            if loop.context.ranks is not None:
                loop.context.ranks.roll.run_out(loop.phases.latest_step + 1)

    def all_ran_out_of_batches(self) -> None:
        """DDP has given every rank the weights of the one that went on longest."""
        loop = self._loop
        with loop.work.checks():
            if loop.context.ranks is not None:
                roll = loop.context.ranks.roll
                loop.phases.catch_up(max(roll.ran_out().values()))
                roll.joins += 1
            self._observers.weights.drop_copies(loop.inventory.tracked)
        loop.plan_again()

    def intent_border(self, _: Mark) -> None:
        """Edits before an ``intended`` block are not its own, and those inside it are."""
        if not self._observers.following or private.in_backward():
            return
        if Origin.here().outside("torch.nn.modules.module") is not None:
            return  # a mark inside a layer
        with self._loop.work.checks():
            for phase in self._loop.phases.active:
                if phase.optimizer is None:
                    continue
                self._observers.gradients.settle(phase.parameters)
                self._observers.settle_weights_and_state(phase)


def scale_of(roots: Sequence[Tensor]) -> Tensor | None:
    """The factor that a gradient scaler gave this loss, if one did."""
    node = roots[0].grad_fn if roots else None
    for _ in range(thresholds.OPS_AFTER_LOSS_SCALING):
        if node is None:
            break
        metadata: Any = node.metadata
        if _SCALE in metadata:
            scale: Tensor = metadata[_SCALE]
            return scale
        node = node.next_functions[0][0] if node.next_functions else None
    return None
