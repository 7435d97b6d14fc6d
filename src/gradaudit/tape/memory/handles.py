"""Handles on tensors whose contents never change. Never write to what one loads."""

import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from torch import Tensor

from gradaudit.numerics.tensors import Geometry, bytes_of, is_dense_block, overwrite, same_bits
from gradaudit.tape.flags import Flag, bits_differ
from gradaudit.tape.memory import offload
from gradaudit.torch_api import private

BYTES_AT_ONCE = 4 * 2**20  # of a large tensor that is compared or put back


class Parked(Protocol):
    """A tensor's bytes, somewhere slower."""

    def read(self, start: int, stop: int) -> Tensor: ...


class Keeper(Protocol):
    """What a handle needs from the budget that it counts toward."""

    def park(self, data: Tensor) -> Parked: ...

    def readmit(self, handle: "SpillableTensor") -> bool: ...

    def forget(self, handle: "SpillableTensor") -> None: ...


class StoredTensor:
    """A tensor that stays where it is: one that is small or of an unusual layout."""

    __slots__ = ("__weakref__", "_tensor")

    def __init__(self, tensor: Tensor | None) -> None:
        self._tensor = tensor

    @property
    def is_spilled(self) -> bool:
        return self._tensor is None

    def stride(self) -> tuple[int, ...]:
        return self.load().stride()

    def load(self) -> Tensor:
        tensor = self._tensor
        return self._fetch() if tensor is None else tensor

    def load_for_autograd(self) -> Tensor:
        """Autograd refuses tensors made in inference mode, so such a one is copied, once."""
        tensor = self._tensor
        if tensor is None:
            tensor = self._fetch()
        if tensor.is_inference():
            tensor = tensor.clone()
            if self._tensor is not None:
                self._tensor = tensor
        return tensor

    def has_loaded(self, tensor: Tensor) -> bool:
        """Whether this very object came from ``load``."""
        return tensor is self._tensor

    def parts_beside(self, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching parts of the two tensors. Those of ``other`` are views of its memory."""
        yield self.load(), other

    def matches(self, other: Tensor) -> bool:
        return all(same_bits(ours, theirs) for ours, theirs in self.parts_beside(other))

    def differs_from(self, other: Tensor) -> Flag:
        """The opposite of ``matches``, which does not wait for a device that holds both."""
        if other.is_cpu or self.is_spilled:
            return not self.matches(other)
        return bits_differ(self.load(), other)

    def correct(self, contents: Tensor) -> None:
        """For a value that has only just been stored."""
        overwrite(self.load(), contents)

    def free(self) -> None:
        self._tensor = None

    def _fetch(self) -> Tensor:
        raise RuntimeError("this tape has been released")


class BorrowedTensor(StoredTensor):
    """The user's own tensor, until a copy takes its place for every value that shares it."""

    __slots__ = ("_copy",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._copy: StoredTensor | None = None

    @property
    def is_spilled(self) -> bool:
        return self._tensor is None if self._copy is None else self._copy.is_spilled

    def stride(self) -> tuple[int, ...]:
        return super().stride() if self._copy is None else self._copy.stride()

    def has_loaded(self, tensor: Tensor) -> bool:
        return tensor is self._tensor if self._copy is None else self._copy.has_loaded(tensor)

    def load_for_autograd(self) -> Tensor:
        return super().load_for_autograd() if self._copy is None else self._copy.load_for_autograd()

    def give_back(self, copy: Callable[[Tensor], StoredTensor]) -> None:
        if self._tensor is not None:
            self._copy, self._tensor = copy(self._tensor), None

    def _fetch(self) -> Tensor:
        return super()._fetch() if self._copy is None else self._copy.load()


class _Fetched(StoredTensor):
    """It lets go of its tensor when asked, and can make it again."""

    __slots__ = ("_geometry", "_in_use")

    def __init__(self, tensor: Tensor | None, geometry: Geometry) -> None:
        self._tensor, self._geometry = tensor, geometry
        self._in_use: weakref.ref[Tensor] | None = None  # it may live on in a caller's hands

    def stride(self) -> tuple[int, ...]:
        return self._geometry.stride

    def has_loaded(self, tensor: Tensor) -> bool:
        return tensor is self._tensor or tensor is self._still_in_use()

    def let_go(self) -> None:
        if self._tensor is not None:
            self._in_use, self._tensor = weakref.ref(self._tensor), None

    def _still_in_use(self) -> Tensor | None:
        return None if self._in_use is None else self._in_use()


class SpillableTensor(_Fetched):
    """A dense tensor of our own, which moves to the host or to disk when room is needed."""

    __slots__ = ("_dtype", "_keeper", "_parked", "device", "nbytes", "windows")

    def __init__(self, tensor: Tensor, keeper: Keeper) -> None:
        self._keeper, self._tensor = keeper, None  # for __del__, if the next line raises
        super().__init__(tensor, Geometry(tensor.shape, tensor.stride(), 0))
        self.device, self.nbytes, self._dtype = tensor.device, tensor.nbytes, tensor.dtype
        self.windows: list[weakref.ref[Window]] = []  # those that hold on to its memory
        self._parked: Parked | None = None

    def spill(self, was_borrowed: bool = False) -> None:
        if self._parked is None and self._tensor is not None:
            self._park(self._tensor)
        self.let_go()
        if was_borrowed:
            self._in_use = None
        while self.windows:
            if (window := self.windows.pop()()) is not None:
                window.let_go()

    def read(self, start: int, stop: int) -> Tensor:
        if self._tensor is not None:
            return bytes_of(self._tensor)[start:stop]
        assert self._parked is not None
        data = self._parked.read(start, stop)
        return data if self.device.type == "cpu" else offload.OffloadedTensor.of(data, self.device)

    def parts_beside(self, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """In small parts, so that weights can be put back even when memory has run out."""
        size, stride, _ = self._geometry
        if (
            self._tensor is not None
            or self._parked is None
            or not is_dense_block(other)
            or (other.shape, other.stride(), other.dtype) != (size, stride, self._dtype)
        ):
            yield self.load(), other
            return
        for start in range(0, self.nbytes, BYTES_AT_ONCE):
            stop = min(start + BYTES_AT_ONCE, self.nbytes)
            yield self.read(start, stop), bytes_of(other)[start:stop]

    def correct(self, contents: Tensor) -> None:
        tensor = self.load()
        overwrite(tensor, contents)
        if self._parked is not None:
            self._park(tensor)

    def free(self) -> None:
        if self._tensor is not None:
            self._keeper.forget(self)
        self._tensor = self._parked = self._in_use = None

    __del__ = free

    def _park(self, tensor: Tensor) -> None:
        with private.unobserved():
            self._parked = self._keeper.park(bytes_of(tensor))

    def _fetch(self) -> Tensor:
        if self._parked is None:
            return super()._fetch()
        tensor = self._still_in_use()
        if tensor is None:
            with offload.loading() as bring:
                data = self._parked.read(0, self.nbytes)
                tensor = bring(data.view(self._dtype).as_strided(*self._geometry), self.device)
            self._in_use = weakref.ref(tensor)
        if not isinstance(tensor, offload.OffloadedTensor) and self._keeper.readmit(self):
            self._tensor = tensor
        return tensor


class Window(_Fetched):
    """A view of a stored tensor, which takes no memory of its own."""

    __slots__ = ("_whole",)

    def __init__(self, whole: StoredTensor, geometry: Geometry) -> None:
        self._tensor = self._in_use = None
        self._whole, self._geometry = whole, geometry

    @property
    def is_spilled(self) -> bool:
        return self._whole.is_spilled

    def _fetch(self) -> Tensor:
        whole, tensor = self._whole, self._still_in_use()
        if tensor is None:
            tensor = whole.load().as_strided(*self._geometry)
        self._tensor = tensor
        if whole.is_spilled:
            self.let_go()
        elif isinstance(whole, SpillableTensor):
            whole.windows.append(weakref.ref(self))
        return tensor
