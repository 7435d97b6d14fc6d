"""PyTorch's own files. No code in one is ever run.

torch's restricted unpickler builds the tensors. For any other class or function that a file
names, such as ``argparse.Namespace``, it is given a stand-in that does nothing.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradaudit.diffing.pickle_survey import Kind
from gradaudit.diffing.worker import StepError, Worker
from gradaudit.numerics import thresholds
from gradaudit.report.errors import UsageError
from gradaudit.report.failures import raise_if_out_of_memory

_SECONDS_FOR_A_PICKLE = 5.0  # without its tensors' values, which is most of a file

_NESTS = ("state_dict", "model_state_dict", "model", "module", "net", "weights")
_SAVE_ALONE = "Save model.state_dict() alone, or use safetensors"


class Unread:
    """Stands in for an object, and drops whatever the file gives it."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _PlainMapping:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


class _PlainSequence:
    def __new__(cls, *_: object) -> Any:
        return []


_STAND_INS = {"object": Unread, "mapping": _PlainMapping, "sequence": _PlainSequence}


def new_surveyor() -> Worker:
    function = "gradaudit.diffing.pickle_survey:survey"
    return Worker(function, "unpickling it", _SECONDS_FOR_A_PICKLE)


class TorchFile:
    def __init__(self, path: Path, is_archive: bool, surveyor: Worker) -> None:
        self._path, self.is_mapped = path, is_archive
        if is_archive:
            _require_plain_archive(path)
        try:
            self._named: dict[str, Kind] = surveyor.call(path, is_archive)
        except StepError as error:
            raise UsageError(
                f"{path} is truncated, damaged or no PyTorch checkpoint, or loading it could run "
                f"code: {error}"
            ) from None
        except UsageError as error:
            raise UsageError(f"cannot read {path}: {error}") from None

    def load(self) -> Mapping[Any, object]:
        """The state dict, whose tensors are views of the file if it is an archive."""
        stand_ins: list[Any] = [(_STAND_INS[kind], name) for name, kind in self._named.items()]
        try:
            with torch.serialization.safe_globals(stand_ins):
                content = torch.load(self._path, "cpu", weights_only=True, mmap=self.is_mapped)
        except pickle.UnpicklingError:
            raise UsageError(
                f"{self._path} holds more than tensors, or is damaged; loading it could run code. "
                f"{_SAVE_ALONE}"
            ) from None
        except Exception as error:
            raise_if_out_of_memory(error)
            raise UsageError(
                f"{self._path} is truncated or is no PyTorch checkpoint: {error}"
            ) from None
        return state_dict_in(content, self._path)


def state_dict_in(content: object, source: object) -> Mapping[Any, object]:
    """The weights, from beside an optimizer's state or inside a training checkpoint."""
    for _ in range(thresholds.DEEPEST_NESTING):
        if not isinstance(content, Mapping):
            raise _no_state_dict(source, [content], type(content).__name__)
        nest = next((key for key in _NESTS if isinstance(content.get(key), Mapping)), None)
        if nest is not None:
            content = content[nest]
        elif any(isinstance(value, Tensor) for value in content.values()):
            return content
        else:
            keys = [key for key in content if isinstance(key, str | int)]
            raise _no_state_dict(source, list(content.values()), f"keys {keys[:4]}")
    raise UsageError(
        f"{source} holds itself, or is nested deeper than the limit of "
        f"{thresholds.DEEPEST_NESTING} levels"
    )


def tensors_in(state: Mapping[Any, object]) -> dict[str, Tensor]:
    return {
        str(name): value
        for name, value in state.items()
        if isinstance(name, str | int) and isinstance(value, Tensor)
    }


def _no_state_dict(source: object, values: list[object], found: str) -> UsageError:
    if any(isinstance(value, Unread) for value in values):
        return UsageError(
            f"{source} holds Python objects and no state dict; loading those could run code. "
            f"{_SAVE_ALONE}"
        )
    return UsageError(f"{source} holds no state dict (found {found})")


def _require_plain_archive(path: Path) -> None:
    """A compressed entry may unpack to any size, and a mapping would read it as it is packed."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise UsageError(f"{path} is truncated: the end of its archive is missing") from None
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
        raise UsageError(
            f"{path} is a compressed archive or TorchScript, not what torch.save writes. "
            f"{_SAVE_ALONE}"
        )
