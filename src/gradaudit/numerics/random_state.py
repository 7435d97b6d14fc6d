"""Random states, saved and put back."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy
import torch

HostGenerator = numpy.random.Generator | numpy.random.RandomState | random.Random


class RandomState:
    """The state of torch's default generators on some devices, and of explicit generators."""

    def __init__(
        self, devices: Iterable[torch.device] = (), generators: Iterable[torch.Generator] = ()
    ) -> None:
        self._cpu = torch.get_rng_state()
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in set(devices)
            if device.type not in ("cpu", "meta")
        }
        self._generators = [(generator, generator.get_state()) for generator in generators]

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            _set_default_state(device, state)
        for generator, state in self._generators:
            generator.set_state(state)

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Draw the same numbers again, and leave the generators as they are now."""
        now = self._as_it_is_now()
        try:
            self.restore()
            yield
        finally:
            now.restore()

    def _as_it_is_now(self) -> "RandomState":
        return RandomState(self._devices, (generator for generator, _ in self._generators))


class GlobalRandomState(RandomState):
    """Also Python's and NumPy's generators, global and given, which user code draws from."""

    def __init__(
        self, devices: Iterable[torch.device] = (), others: Iterable[HostGenerator] = ()
    ) -> None:
        super().__init__(devices)
        self._python = random.getstate()
        self._numpy = numpy.random.get_state()  # noqa: NPY002
        self._others = list(others)
        self._restorers = [_restorer(generator) for generator in self._others]

    def as_table(self) -> dict[str, Any]:
        """Return the states of the global generators as tensors and plain values."""
        devices = {device.type: state for device, state in self._devices.items()}
        name, words, *rest = self._numpy
        own = {"python": self._python, "numpy": (name, list(map(int, words)), *rest)}
        return {"cpu": self._cpu, **devices, **own}

    @staticmethod
    def from_table(table: dict[str, Any], devices: Iterable[torch.device]) -> "GlobalRandomState":
        """Rebuild one for those of the devices that are of a kind which it has a state for."""
        state = GlobalRandomState()
        state._cpu, state._python, state._numpy = table["cpu"], table["python"], table["numpy"]
        state._devices = {d: table[d.type] for d in devices if d.type in table.keys() - {"cpu"}}
        return state

    def _as_it_is_now(self) -> RandomState:
        return GlobalRandomState(self._devices, self._others)

    def restore(self) -> None:
        super().restore()
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)  # noqa: NPY002
        for restore in self._restorers:
            restore()


def devices_in_use(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    """The devices whose default generators code on these tensors may draw from."""
    devices = {tensor.device for tensor in tensors}
    accelerator = torch.accelerator.current_accelerator()
    # To ask an unused device for its state would start it, and take memory on it.
    if accelerator is not None and _has_started(torch.get_device_module(accelerator)):
        devices.add(torch.device(accelerator.type, torch.accelerator.current_device_index()))
    return devices


def _has_started(module: Any) -> bool:
    return hasattr(module, "is_initialized") and module.is_initialized()


def seed_default_generators(devices: Iterable[torch.device], seed: int) -> None:
    """Seed the host and these devices. ``torch.manual_seed`` would seed all, saved or not."""
    torch.default_generator.manual_seed(seed)
    for device in devices:
        if device.type not in ("cpu", "meta"):
            _set_default_state(device, torch.Generator(device).manual_seed(seed).get_state())


def _set_default_state(device: torch.device, state: torch.Tensor) -> None:
    """Set the state of a device's default generator, through a twin that shares it if there is one.

    Setting it directly has a side effect on CUDA: the next recurrent layer with dropout draws a
    new seed for cuDNN, which changes every random number of the run from then on.
    """
    module = torch.get_device_module(device)
    try:
        index = module.current_device() if device.index is None else device.index
        twin = module.default_generators[index].graphsafe_get_state()
    except (AttributeError, IndexError, NotImplementedError):
        module.set_rng_state(state, device)
    else:
        twin.set_state(state)


def _restorer(generator: HostGenerator) -> Callable[[], None]:
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, numpy.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
