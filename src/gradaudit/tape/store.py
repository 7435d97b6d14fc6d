"""Where recorded tensors live. Everything else holds a handle, and loads the tensor to use it."""

from torch import Tensor

from gradaudit.numerics.tensors import Geometry


class TapeTooLargeError(Exception):
    """The tape would pass its memory limit."""


class StoredTensor:
    """A handle on a tensor whose contents never change. Never write to what it loads."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor | None = tensor

    def load(self) -> Tensor:
        if self._tensor is None:
            raise RuntimeError("this tape has been released")
        return self._tensor

    def load_for_autograd(self) -> Tensor:
        """Autograd refuses tensors made in inference mode, so such a one is copied, once."""
        tensor = self.load()
        if tensor.is_inference():
            tensor = self._tensor = tensor.clone()
        return tensor

    def free(self) -> None:
        self._tensor = None


class TensorStore:
    """The tensors of one tape. ``bytes`` counts the copies that it has made."""

    def __init__(self, limit: int | None = None) -> None:
        self.bytes = 0
        self._limit = limit
        self._handles: list[StoredTensor] = []

    def copy(self, tensor: Tensor) -> StoredTensor:
        """Keep the tensor's present contents."""
        self.bytes += tensor.numel() * tensor.element_size()
        if self._limit is not None and self.bytes > self._limit:
            raise TapeTooLargeError
        return self.borrow(tensor.detach().clone())

    def borrow(self, tensor: Tensor) -> StoredTensor:
        """Keep the tensor itself. The caller must replace it with a copy before any write to it."""
        handle = StoredTensor(tensor)
        self._handles.append(handle)
        return handle

    def window(self, whole: StoredTensor, geometry: Geometry) -> StoredTensor:
        """A view of a stored tensor, which takes no memory of its own."""
        return self.borrow(whole.load().as_strided(*geometry))

    def release(self) -> None:
        for handle in self._handles:
            handle.free()
        self._handles.clear()
