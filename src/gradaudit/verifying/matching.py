"""Holds the tensors of a checkpoint against the digests of one snapshot."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from gradaudit.comparing.names import partners
from gradaudit.diffing.checkpoint import Checkpoint, plainly_named
from gradaudit.diffing.names import load_as_transformers_does
from gradaudit.diffing.stored import Stored, spans
from gradaudit.numerics.digests import dtype_named, name_of_dtype, sha256_of
from gradaudit.numerics.tensors import same_bits
from gradaudit.report.finding import Box
from gradaudit.report.provenance import Digest, Snapshot

# In memory PEFT puts an adapter's name after these, and in its files it leaves that out.
_ADAPTER_NAME = re.compile(r"\b(?:lora_\w+|\w+_l|modules_to_save|trainable_tokens_delta)\.([^.]+)")

Tensors = dict[str, list[Digest]]


@dataclass
class Match:
    """The names are the file's, but for those in ``absent``, which only the run has."""

    same: list[str] = field(default_factory=list)
    different: list[str] = field(default_factory=list)
    unknown: dict[str, str] = field(default_factory=dict)  # why each cannot be compared
    foreign: list[str] = field(default_factory=list)
    absent: Tensors = field(default_factory=dict)
    matched: set[Digest] = field(default_factory=set)
    elements: int = 0  # of the run's tensors that have a partner of their shape


class Matcher:
    """A base may have been cast as it was loaded. A run's own checkpoint must be exact."""

    def __init__(self, checkpoint: Checkpoint, is_base: bool) -> None:
        self._checkpoint, self._is_base = checkpoint, is_base
        self._sha256, self._as_loaded = cache(self._hash), cache(self._load)

    def match(self, snapshot: Snapshot) -> Match:
        stored, tensors, pairs = self._pair(snapshot)
        if self._is_base:
            pairs = {n: own for n, own in pairs.items() if _may_hold(tensors[own][0], stored[n])}
        match = Match(foreign=[name for name in stored if name not in pairs])
        for name, own in pairs.items():
            self._compare(name, stored[name], tensors[own], match)
        paired = set(pairs.values())
        hashes = {digest.sha256 for own in paired for digest in tensors[own]}
        for name, digests in tensors.items():  # a file has one name for tied weights
            if name not in paired and not hashes.issuperset(d.sha256 for d in digests):
                match.absent[name] = digests
        return match

    def _pair(self, snapshot: Snapshot) -> tuple[dict[str, Stored], Tensors, dict[str, str]]:
        """Return the file's tensors and the run's, under the names that pair the most."""
        namings, stored = list(self._namings(snapshot)), self._checkpoint.tensors
        options = [(stored, tensors, partners(tensors, stored)) for tensors in namings]
        if all(len(pairs) < min(len(stored), len(tensors)) for _, tensors, pairs in options):
            loaded = self._as_loaded()
            options += [(loaded, tensors, partners(tensors, loaded)) for tensors in namings]
        return max(options, key=lambda option: len(option[2]))

    def _namings(self, snapshot: Snapshot) -> Iterator[Tensors]:
        tensors: Tensors = defaultdict(list)
        for digest in snapshot.digests:
            tensors[digest.name].append(digest)
        if self._is_base:  # PEFT trains a copy of a head, and keeps the original beside it
            kept = {name: own for name, own in tensors.items() if "modules_to_save." not in name}
            yield plainly_named({n.replace("original_module.", ""): d for n, d in kept.items()})
            return
        yield plainly_named(dict(tensors))
        for adapter in sorted({m[1] for name in tensors for m in _ADAPTER_NAME.finditer(name)}):
            name = rf"\.{re.escape(adapter)}"
            part = re.compile(rf"(?<=lora_magnitude_vector){name}\.weight$|{name}(?=\.|$)")
            yield plainly_named({part.sub("", full): own for full, own in tensors.items()})

    def _load(self) -> dict[str, Stored]:
        loaded = replace(self._checkpoint)
        load_as_transformers_does(loaded)
        return loaded.tensors

    def _compare(self, name: str, stored: Stored, digests: list[Digest], match: Match) -> None:
        shape, dtype = digests[0].shape, dtype_named(digests[0].dtype)
        forms = f"it is {name_of_dtype(stored.dtype)}, and the run had {digests[0].dtype}"
        parts = {digest.part for digest in digests}
        if dtype is None or dtype.is_floating_point != stored.dtype.is_floating_point:
            match.unknown[name] = forms
        elif shape != stored.shape:
            if self._is_base:
                match.unknown[name] = "the run had it with more rows"
            else:
                match.different.append(name)
            return
        elif () not in parts and sum(map(_size, parts)) != math.prod(shape):
            match.unknown[name] = "the report lacks some ranks' shards of it"
        else:
            found = {d for d in digests if self._sha256(stored, dtype, d.part) == d.sha256}
            was_rounded = dtype != stored.dtype and stored.dtype.itemsize <= dtype.itemsize
            if {digest.part for digest in found} == parts:
                match.same.append(name)
                match.matched |= found
            elif was_rounded and not self._is_base:
                match.unknown[name] = forms
            else:
                match.different.append(name)
        match.elements += math.prod(shape)

    def _hash(self, stored: Stored, dtype: torch.dtype, part: Box) -> str | None:
        """Return None if the file holds bits that the run's dtype could not."""
        (first, last), *others = part or ((0, stored.length),)
        window = (slice(None), *(slice(*span) for span in others))
        is_exact = True

        def slices() -> Iterator[Tensor]:
            nonlocal is_exact
            for start, stop in spans(last - first, stored.width):
                rows = stored.rows(first + start, first + stop)[window]
                if dtype != rows.dtype and not self._is_base:
                    is_exact &= same_bits(rows.to(dtype).to(rows.dtype), rows)
                yield rows.to(dtype)

        digest = sha256_of(slices())
        return digest if is_exact else None


def _may_hold(digest: Digest, base: Stored) -> bool:
    """Added tokens keep the base's rows, and so does quantising. Any other shape is a new layer."""
    dtype = dtype_named(digest.dtype)
    if dtype is None or dtype.is_floating_point != base.dtype.is_floating_point:
        return True
    return digest.shape[1:] == base.shape[1:] and digest.shape[:1] >= base.shape[:1]


def _size(part: Box) -> int:
    return math.prod(stop - start for start, stop in part)
