"""What a call that reaches a function mode will do, as far as its function tells beforehand."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradaudit.torch_api import private

_FUNCTIONS_REMEMBERED = 4096
_PROPERTIES_WITH_CONTENTS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_QUESTIONS = {"size", "dim", "numel", "stride", "is_floating_point", "is_contiguous", "__len__"}
_COPY_NUMBERS_OUT = {"item", "tolist", "__float__"}
_SHARE_MEMORY = {"numpy", "__array__", "data_ptr", "__dlpack__", "untyped_storage"}
_CHANGE_THE_OBJECT = {"requires_grad_", "detach_", "retain_grad", "register_hook", "share_memory_"}
_AUGMENTED = {
    f"__i{name}__" for name in ["add", "sub", "mul", "div", "truediv", "floordiv", "pow", "mod"]
}
_COLLECTIVES_THAT_WRITE = {"all_reduce", "broadcast", "reduce"}


class Effect(Enum):
    NONE = auto()  # it answers a question about a tensor, such as its shape
    COMPUTES = auto()
    WRITES = auto()  # to its first argument, which may be a list
    CHANGES_OBJECT = auto()  # its first argument's hooks or flags, and not its contents
    COPIES_NUMBERS_OUT = auto()
    SHARES_MEMORY = auto()  # with NumPy or a kernel, which may then read or write unseen
    SETS_GRADIENT = auto()
    SETS_DATA = auto()
    SWITCHES_GRADIENTS = auto()


class CallTraits(NamedTuple):
    name: str  # without the prefix of a ``foreach`` function
    effect: Effect
    may_draw: bool  # random numbers


_GETTERS = dict.fromkeys(_PROPERTIES_WITH_CONTENTS, Effect.COMPUTES)
_SETTERS = {"grad": Effect.SETS_GRADIENT, "_grad": Effect.SETS_GRADIENT, "data": Effect.SETS_DATA}
_SETTERS |= {"requires_grad": Effect.CHANGES_OBJECT}
_BY_NAME = {
    **dict.fromkeys(_QUESTIONS, Effect.NONE),
    **dict.fromkeys(_COPY_NUMBERS_OUT, Effect.COPIES_NUMBERS_OUT),
    **dict.fromkeys(_SHARE_MEMORY, Effect.SHARES_MEMORY),
    **dict.fromkeys(_CHANGE_THE_OBJECT, Effect.CHANGES_OBJECT),
    **dict.fromkeys({"__setitem__", *_AUGMENTED, *_COLLECTIVES_THAT_WRITE}, Effect.WRITES),
    **dict.fromkeys(("_record_function_enter_new", "_record_function_exit"), Effect.NONE),
    "backward": Effect.NONE,
    "_set_grad_enabled": Effect.SWITCHES_GRADIENTS,
}


@lru_cache(maxsize=_FUNCTIONS_REMEMBERED)
def call_traits(function: Callable[..., Any]) -> CallTraits:
    name = getattr(function, "__name__", "").partition(".")[0].removeprefix("_foreach_")
    if name in ("__get__", "__set__"):
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        effects = _GETTERS if name == "__get__" else _SETTERS
        return CallTraits(attribute, effects.get(attribute, Effect.NONE), may_draw=False)
    is_in_place = name.endswith("_") and not name.endswith("__")  # torch's own convention
    effect = _BY_NAME.get(name, Effect.WRITES if is_in_place else Effect.COMPUTES)
    return CallTraits(name, effect, _may_draw(function, name))


def written_by(traits: CallTraits, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the tensors that a call is about to write to."""
    if "out" in kwargs:
        target = kwargs["out"]
    elif traits.effect is Effect.WRITES or kwargs.get("inplace"):
        target = args[0] if args else kwargs.get("tensor")  # the second is how nn.init calls
    else:
        return []
    targets = target if isinstance(target, list | tuple) else [target]
    return [item for item in targets if isinstance(item, Tensor)]


def _may_draw(function: Callable[..., Any], name: str) -> bool:
    """Ask the operator of that name. A function that is written in Python may call any."""
    if isinstance(function, FunctionType) or private.is_registered_operator(function):
        return True
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if private.is_registered_operator(packet) and packet else []
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, o).tags for o in overloads)
