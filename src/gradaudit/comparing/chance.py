"""Notes what each side draws at random, and tells whether that may explain a difference."""

import pickle
import random
import zlib
from typing import Any

import numpy
import torch
from torch import Tensor

from gradaudit.comparing.sample import Draw, Sample, Step
from gradaudit.numerics.tensors import flat_tensors
from gradaudit.tape.operators import FUSED_RECURRENCE, Traits, has_dropout
from gradaudit.tape.origin import Origin, any_is_compiled
from gradaudit.torch_api import private

_MOST_DRAWS = 100_000


class DrawLog:
    def __init__(self) -> None:
        self.draws: list[Draw] = []
        self.step: Step = None
        self.makes_data = False  # whatever is drawn now

    def note(self, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note an operator that takes a seed. A checkpoint's backward only repeats its draws."""
        is_fused = "attention" in traits.name or traits.name in FUSED_RECURRENCE
        if private.in_backward() or (is_fused and not has_dropout(args)):
            return
        if len(self.draws) >= _MOST_DRAWS:
            return
        tensors = flat_tensors(args)
        device = tensors[0].device if tensors else torch.device(kwargs.get("device") or "cpu")
        if device.type == "meta":
            return
        forms = [(tuple(tensor.shape), tensor.stride()) for tensor in tensors[:1]]
        sizes = [tuple(item) for item in args if isinstance(item, list) and not flat_tensors(item)]
        state = _checksum(_state_of(kwargs.get("generator"), device))
        origin = Origin.here()
        signature = traits.name, device.type, state, *forms, *sizes
        where = f"{traits.name}{origin.at_line()}"
        is_compiled = any_is_compiled([origin])
        self.draws.append(Draw(signature, self.step, where, self.makes_data, is_compiled))


def generator_states() -> dict[str, int]:
    """Return a checksum of the state of each global generator."""
    return {
        "torch's": _checksum(torch.get_rng_state()),
        "Python's": zlib.crc32(pickle.dumps(random.getstate())),
        "NumPy's": zlib.crc32(pickle.dumps(numpy.random.get_state())),  # noqa: NPY002
    }


def have_same_examples(reference: Sample, candidate: Sample, step: Step) -> bool:
    """Return whether their models were given the same rows, in any batches and on any rank."""
    theirs, ours = (frozenset().union(*s.examples.get(step, ())) for s in (reference, candidate))
    return bool(theirs) and theirs == ours


def unequal_draws(
    plain: tuple[Sample, Sample], jittered: tuple[Sample, Sample], step: Step
) -> str | None:
    """Say how the sides' random numbers differ up to this step, if they may have changed it."""
    ignores_data = step is not None and have_same_examples(*plain, step)
    theirs, ours = (
        [d for d in sample.draws if (d.step or 0) <= (step or 0)] for sample in jittered
    )
    if ignores_data:
        theirs, ours = ([draw for draw in own if not draw.makes_data] for own in (theirs, ours))
    if compiled := next((draw for draw in (*ours, *theirs) if draw.is_compiled), None):
        return f"compiled code draws numbers of its own ({compiled.where})"
    for their, our in zip(theirs, ours, strict=False):
        if their.signature != our.signature:
            return f"the sides draw different random numbers ({our.where})"
    if extra := ours[len(theirs) :] or theirs[len(ours) :]:
        return f"only one side draws random numbers ({extra[0].where})"
    return None if ignores_data else _unequal_generator(plain, jittered, step)


def _unequal_generator(
    plain: tuple[Sample, Sample], jittered: tuple[Sample, Sample], step: Step
) -> str | None:
    """An unseeded one differs on each run. If it is used, a side does not repeat itself."""
    theirs, ours = (sample.generators.get(step, {}) for sample in plain)
    again = [sample.generators.get(step, {}) for sample in jittered]
    for name, state in theirs.items():
        is_seeded = again[0].get(name) == state and again[1].get(name) == ours.get(name)
        if is_seeded and ours.get(name) != state:
            return f"the sides leave {name} random generator in different states"
    return None


def _state_of(generator: torch.Generator | None, device: torch.device) -> Tensor:
    if generator is not None:
        return generator.get_state()
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _checksum(state: Tensor) -> int:
    return zlib.crc32(state.numpy().tobytes())
