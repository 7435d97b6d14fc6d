"""The files in which one run of a program leaves its steps, and their reading as one sample.

A tensor's file is named by its contents, so what ranks, steps or runs share is stored once. Only
gradaudit writes to these folders, which are private to the user and go when the command ends.
"""

import hashlib
import os
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gradaudit.comparing.launch import Launch
from gradaudit.comparing.sample import Draw, Key, ModuleCall, Place, Quantity, Sample
from gradaudit.numerics.precision import Precision
from gradaudit.numerics.tensors import dense, memory_of
from gradaudit.report.storage import write_bytes
from gradaudit.torch_api.distributed import Part, window_of

_RECORD = ".record"


class TensorFile(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def write(tensor: Tensor, launch: Launch) -> "TensorFile":
        block = dense(tensor).resolve_conj().cpu().contiguous()
        contents = memory_of(block) if block.numel() else b""
        name = hashlib.sha256(contents).hexdigest()
        path = launch.folder / name
        if launch.leader is not None and (launch.leader / name).exists():
            path = launch.leader / name
        elif not path.exists():
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(contents)
            draft.replace(path)
        return TensorFile(path, tuple(block.shape), block.dtype)

    def load(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        if tensor.numel():
            with self.path.open("rb") as file:
                file.readinto(memory_of(tensor))
        return tensor


class Piece(NamedTuple):
    """One rank's part of a tensor."""

    file: TensorFile
    part: Part
    whole_shape: tuple[int, ...]
    before: TensorFile | None = None  # of an update, whose ``file`` has the weights after it


@dataclass
class StepEntry:
    """What one rank has seen of one step, over all of its optimizers."""

    pieces: dict[tuple[Quantity, str], Piece] = field(default_factory=dict)
    losses: list[Tensor] = field(default_factory=list)  # one for each backward
    norms: list[Tensor] = field(default_factory=list)  # one for each clipping
    calls: list[ModuleCall] = field(default_factory=list)
    examples: frozenset[int] = frozenset()
    places: dict[tuple[Quantity, str], Place] = field(default_factory=dict)
    settings: dict[str, dict[str, object]] = field(default_factory=dict)  # by parameter
    generators: dict[str, int] = field(default_factory=dict)
    overflows: int = 0  # steps that a gradient scaler has skipped so far


@dataclass
class RankRecord:
    rank: int = 0
    ranks: int = 1
    steps: list[StepEntry] = field(default_factory=list)
    frozen: dict[str, Tensor] = field(default_factory=dict)  # some elements of each such weight
    never_stepped: list[str] = field(default_factory=list)  # though an optimizer holds them
    has_compiled_code: bool = False
    draws: list[Draw] = field(default_factory=list)
    rounding: float = 0.0
    obstacle: str | None = None  # why the recording has ended early

    def write(self, launch: Launch) -> None:
        write_bytes(launch.folder / f"{self.rank}{_RECORD}", pickle.dumps(self))


class RecordedRun(Mapping[Key, Tensor]):
    """All ranks of one run. A tensor is put together from their pieces when it is asked for."""

    def __init__(self, folder: Path) -> None:
        records = (pickle.loads(path.read_bytes()) for path in folder.glob(f"*{_RECORD}"))
        self.records: list[RankRecord] = sorted(records, key=lambda record: record.rank)
        self.steps = min((len(record.steps) for record in self.records), default=0)
        self._numbers: dict[Key, Tensor] = {}
        self._replicas: dict[Key, dict[int, list[Piece]]] = defaultdict(dict)
        for step in range(self.steps):
            for entry in self.entries(step):
                for (quantity, name), piece in entry.pieces.items():
                    replicas = self._replicas[Key(quantity, step, name)]
                    replicas.setdefault(piece.part.whole, []).append(piece)
            self._add_numbers(step)
        self._replicas = dict(self._replicas)

    def entries(self, step: int) -> list[StepEntry]:
        return [record.steps[step] for record in self.records]

    def names(self, step: int) -> dict[str, tuple[int, ...]]:
        """Return the parameters that took this step, with their shapes."""
        return {
            name: piece.whole_shape
            for entry in self.entries(step)
            for (quantity, name), piece in entry.pieces.items()
            if quantity is Quantity.WEIGHT
        }

    def replicas(self, key: Key) -> list[list[Piece]]:
        """Return the pieces of each whole copy. A gradient that is None has none."""
        return list(self._replicas.get(key._replace(replica=0), {}).values())

    def replica_of(self, key: Key, part: Part) -> int:
        """Return the number of the copy that this part belongs to, or 0 if there is no such."""
        wholes = list(self._replicas.get(key, {}))
        return wholes.index(part.whole) if part.whole in wholes else 0

    def pieces(self, key: Key) -> list[Piece]:
        replicas = self.replicas(key)
        return replicas[key.replica if key.replica < len(replicas) else 0] if replicas else []

    def weights_after(self, key: Key) -> Tensor:
        return _joined(self.pieces(key._replace(quantity=Quantity.UPDATE)))

    def as_sample(self) -> Sample:
        sample, first = Sample(self), self.records[0]
        for step, entry in enumerate(first.steps[: self.steps]):
            sample.calls[step], sample.generators[step] = entry.calls, entry.generators
            sample.examples[step] = [each.examples for each in self.entries(step)]
            sample.places |= {Key(q, step, name): at for (q, name), at in entry.places.items()}
        sample.has_compiled_code = any(record.has_compiled_code for record in self.records)
        sample.draws = first.draws
        sample.rounding = max(record.rounding for record in self.records)
        return sample

    def __getitem__(self, key: Key) -> Tensor:
        if key in self._numbers:
            return self._numbers[key]
        if key not in self:
            raise KeyError(key)
        if not (pieces := self.pieces(key)):
            (weight, *_) = self.pieces(key._replace(quantity=Quantity.WEIGHT))
            return torch.zeros(weight.whole_shape, dtype=weight.file.dtype, device="cpu")
        if key.quantity is not Quantity.UPDATE:
            return _joined(pieces)
        before = _joined([piece._replace(file=piece.before) for piece in pieces if piece.before])
        return Precision.SINGLE.cast(_joined(pieces)).sub_(before)

    def __contains__(self, key: object) -> bool:
        if not isinstance(key, Key):
            return False
        stored = Quantity.WEIGHT if key.quantity is Quantity.GRADIENT else key.quantity
        return key in self._numbers or Key(stored, key.step, key.name) in self._replicas

    def __iter__(self) -> Iterator[Key]:
        return iter([*self._numbers, *self._replicas])

    def __len__(self) -> int:
        return len(self._numbers) + len(self._replicas)

    def _add_numbers(self, step: int) -> None:
        """A step's loss is the sum over its backward calls, and the mean over the ranks."""
        entries = self.entries(step)
        for quantity, lists in (
            (Quantity.LOSS, [entry.losses for entry in entries if entry.losses]),
            (Quantity.NORM, [entry.norms for entry in entries if entry.norms]),
        ):
            if lists:
                total = sum(float(number) for own in lists for number in own) / len(lists)
                dtype = max((n.dtype for n in lists[0]), key=lambda each: torch.finfo(each).eps)
                self._numbers[Key(quantity, step)] = torch.tensor(total, dtype=dtype, device="cpu")


def _joined(pieces: list[Piece]) -> Tensor:
    first = pieces[0]
    if len(pieces) == 1 and first.file.shape == first.whole_shape:
        return first.file.load()
    whole = torch.zeros(first.whole_shape, dtype=first.file.dtype, device="cpu")
    for piece in pieces:
        if all(piece.file.shape):
            window = window_of(whole, piece.part.offsets, piece.file.shape)
            window.add_(piece.file.load(), alpha=piece.part.share)
    return whole
