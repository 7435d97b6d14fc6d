"""The JSON file that each rank leaves in a captured step. Its ``Any`` fields are encoded values."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any

from msgspec import Meta

FORMAT = "gradaudit captured step"
FORMAT_VERSION = 1
MANIFEST_NAME = re.compile(r"rank-(\d+)\.json")
TENSORS_SUFFIX = ".safetensors"

Sha256 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


@dataclass
class TensorEntry:
    file: Sha256  # of its contents, so that ranks share what they have in common
    device: str
    dimension_order: tuple[int, ...]  # in memory: another one may choose another kernel
    requires_grad: bool = False
    offsets: tuple[int, ...] | None = None  # of a shard
    whole_shape: tuple[int, ...] | None = None


@dataclass
class ModelEntry:
    kind: str
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    trainable: list[str]
    training: dict[str, bool]  # each module's mode


@dataclass
class OptimizedEntry:
    """One parameter of an optimizer. One that no model holds has its ``weight`` here."""

    group: int
    state: Any
    model: int | None = None
    name: str = ""
    weight: Any = None


@dataclass
class OptimizerEntry:
    kind: str
    groups: list[Any]  # their settings
    parameters: list[OptimizedEntry]


@dataclass
class CallEntry:
    module: str
    arguments: Any
    random_state: Any
    autocast: dict[str, str]
    grad_enabled: bool


@dataclass
class MicroBatchEntry:
    calls: list[CallEntry]
    tensors: Any
    loss: Any


@dataclass
class Manifest:
    step: int
    reason: str
    rank: int
    models: list[ModelEntry]
    optimizers: list[OptimizerEntry]
    micro_batches: list[MicroBatchEntry]
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    format: str = FORMAT
    format_version: int = FORMAT_VERSION


def manifest_name(rank: int) -> str:
    return f"rank-{rank}.json"
