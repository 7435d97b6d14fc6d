"""Stores the weights and gradients around an optimizer's step, and keeps them as the leader's."""

from collections import Counter

from torch import Tensor
from torch.optim import Optimizer

from gradaudit.comparing.launch import Launch
from gradaudit.comparing.names import partners
from gradaudit.comparing.sample import Key, Quantity
from gradaudit.comparing.step_files import Piece, RecordedRun, StepEntry, TensorFile
from gradaudit.live.inventory import Inventory
from gradaudit.live.tracked import Tracked
from gradaudit.numerics.reductions import sample
from gradaudit.numerics.tensors import is_freed, is_plain, like_layout, overwrite
from gradaudit.torch_api import distributed
from gradaudit.torch_api.optimizers import parameters_of

# They choose among implementations, or only remember how a schedule began.
_NO_PART_OF_THE_RULE = {"params", "param_names", "fused", "foreach", "capturable", "initial_lr"}


class UpdateRecorder:
    """Everything is stored under the reference's names, where a parameter has a partner there."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._leader = None if launch.leader is None else RecordedRun(launch.leader)
        self._inventory = Inventory(None, None)
        self._tracked: dict[Tracked, None] = {}  # the inventory forgets what nobody holds
        self._names: dict[int, str] = {}  # by the tensors' ids
        self._steps: Counter[int] = Counter()  # that each has taken
        self._before: dict[int, TensorFile] = {}

    def name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(id(tensor))

    def steps_taken(self, optimizer: Optimizer) -> int:
        """It goes by the parameters, since a loop may make a new optimizer for them."""
        return max((self._steps[id(weight)] for weight in parameters_of(optimizer)), default=0)

    def never_stepped(self, optimizer: Optimizer) -> list[str]:
        weights = self._named(optimizer)
        return [name for name, weight in weights.items() if not self._steps[id(weight)]]

    def frozen_weights(self) -> dict[str, Tensor]:
        weights = {
            name: weight
            for model in self._inventory.models
            for name, weight in model.named_parameters()
            if not weight.requires_grad and weight.is_floating_point()
            if is_plain(weight) and not (weight.is_meta or is_freed(weight))
        }
        return {name: sample(each.detach()).to("cpu", copy=True) for name, each in weights.items()}

    def store_weights(self, optimizer: Optimizer, entry: StepEntry, step: int) -> None:
        groups = {id(w): group for group in optimizer.param_groups for w in group["params"]}
        for name, weight in self._named(optimizer).items():
            entry.settings[name] = _settings(optimizer, groups[id(weight)])
            piece = entry.pieces[Quantity.WEIGHT, name] = self._stored(weight)
            if self._follow(Key(Quantity.WEIGHT, step, name), weight, piece):
                piece = self._stored(weight)
            self._before[id(weight)] = piece.file

    def store_gradients(self, optimizer: Optimizer, entry: StepEntry, step: int) -> None:
        """A fused optimizer gets a scaler's gradients as they are, and unscales them itself."""
        scale = getattr(optimizer, "grad_scale", None)
        factor = 1.0 if scale is None else float(scale)
        for name, weight in self._named(optimizer).items():
            if (gradient := weight.grad) is not None:
                piece = self._stored(gradient if scale is None else gradient / factor)
                entry.pieces[Quantity.GRADIENT, name] = piece
                self._follow(Key(Quantity.GRADIENT, step, name), gradient, piece, factor)

    def store_update(self, optimizer: Optimizer, entry: StepEntry, step: int) -> None:
        for name, weight in self._named(optimizer).items():
            piece = self._stored(weight)._replace(before=self._before.pop(id(weight)))
            entry.pieces[Quantity.UPDATE, name] = piece
            self._follow(Key(Quantity.UPDATE, step, name), weight, piece)
            self._steps[id(weight)] = step + 1

    def _named(self, optimizer: Optimizer) -> dict[str, Tensor]:
        weights = [w for w in parameters_of(optimizer) if w.requires_grad or w.grad is not None]
        if not self._names.keys() >= set(map(id, weights)):
            self._tracked |= dict.fromkeys(self._inventory.track(weights, "optimizer"))
            own = {parameter.name: parameter.key for parameter in self._inventory.tracked}
            leader = self._leader
            theirs = (
                {name for s in range(leader.steps) for name in leader.names(s)} if leader else {}
            )
            renamed = partners(sorted(theirs), own)
            self._names |= {key: renamed.get(name, name) for name, key in own.items()}
            self._tracked |= dict.fromkeys(self._inventory.tracked)
        return {self._names[id(weight)]: weight for weight in weights}

    def _stored(self, tensor: Tensor) -> Piece:
        part = distributed.part_of(tensor, distributed.rank())
        file = TensorFile.write(distributed.finished_inner(tensor.detach()), self._launch)
        return Piece(file, part, tuple(tensor.shape))

    def _follow(self, key: Key, tensor: Tensor, own: Piece, factor: float = 1.0) -> bool:
        """Overwrite a tensor with the leader's, if that is another. Return whether it was."""
        if self._leader is None or distributed.is_partial(tensor) or not all(own.file.shape):
            return False
        key = key._replace(replica=self._leader.replica_of(key, own.part))
        pieces = self._leader.pieces(key)
        if not pieces or pieces[0].whole_shape != own.whole_shape:
            return False
        if any(
            (piece.file, piece.part.offsets) == (own.file, own.part.offsets) for piece in pieces
        ):
            return False
        is_update = key.quantity is Quantity.UPDATE
        whole = self._leader.weights_after(key) if is_update else self._leader[key]
        target = distributed.finished_inner(tensor.detach())
        source = distributed.window_of(whole, own.part.offsets, own.file.shape)
        source = source.to(target.device, target.dtype)
        overwrite(target, like_layout(source if factor == 1 else source * factor, target))
        return True


def _settings(optimizer: Optimizer, group: dict[str, object]) -> dict[str, object]:
    settings: dict[str, object] = {"the optimizer": type(optimizer).__name__}
    for key, value in group.items():
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        numbers = value if isinstance(value, tuple | list) else [value]
        if key not in _NO_PART_OF_THE_RULE and all(isinstance(n, int | float) for n in numbers):
            settings[key] = value if len(numbers) == 1 else tuple(numbers)
    return settings
