"""Gives the tensors of two checkpoints the same names."""

from collections import Counter
from collections.abc import Callable

from gradaudit.diffing.architecture import architecture_in, as_loaded
from gradaudit.diffing.checkpoint import Checkpoint
from gradaudit.diffing.stored import Stored
from gradaudit.diffing.worker import StepError

_PREFIXES_TRIED = 8  # a wrapper's prefix is among the commonest

Tensors = dict[str, Stored]


def match_names(before: Checkpoint, after: Checkpoint) -> None:
    """One of them may lie inside a task's wrapper, or be in transformers' form for files."""
    old, new = with_best_prefix(before.tensors, set(after.tensors)), after.tensors
    if not (old.keys() - new.keys() and new.keys() - old.keys()):
        before.tensors = old
        return
    load_as_transformers_does(before)
    load_as_transformers_does(after)
    before.tensors = with_best_prefix(before.tensors, set(after.tensors))
    if len(before.tensors.keys() ^ after.tensors.keys()) >= len(old.keys() ^ new.keys()):
        before.tensors, after.tensors = old, new


def load_as_transformers_does(checkpoint: Checkpoint) -> None:
    """Does nothing without a configuration, or for the second time."""
    if checkpoint.transposed is not None or checkpoint.folder is None:
        return
    if "model_type" not in checkpoint.config:
        return
    try:
        architecture = architecture_in(checkpoint.folder)
    except StepError as error:
        checkpoint.notes.append(f"names are taken as the files have them, since {error}")
        return
    tensors = checkpoint.tensors = as_loaded(checkpoint.tensors, architecture)
    checkpoint.transposed = {tensors[name] for name in architecture.transposed & tensors.keys()}


def with_best_prefix(
    tensors: Tensors, wanted: set[str], place: Callable[[str], str] = str
) -> Tensors:
    """Add or remove one prefix, so that as many of the ``wanted`` places as can be are found."""
    options = [tensors]
    for prefix in _prefixes(wanted):
        options.append({n if place(n) in wanted else prefix + n: t for n, t in tensors.items()})
    for prefix in _prefixes(set(tensors)):
        options.append({name.removeprefix(prefix): tensor for name, tensor in tensors.items()})
    whole = [option for option in options if len(option) == len(tensors)]
    return max(whole, key=lambda option: len(wanted.intersection(map(place, option))))


def _prefixes(names: set[str]) -> list[str]:
    counts = Counter(name.partition(".")[0] + "." for name in sorted(names) if "." in name)
    return [prefix for prefix, _ in counts.most_common(_PREFIXES_TRIED)]
