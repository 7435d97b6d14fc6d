"""Pairs the parameters of two sides by name, through the prefixes that wrappers add."""

from collections import Counter
from collections.abc import Collection
from itertools import takewhile

_WRAPPERS = {
    "module",
    "_orig_mod",
    "_checkpoint_wrapped_module",
    "_fsdp_wrapped_module",
    "_forward_module",
}
_LONGEST_PREFIX = 4  # parts; PEFT inside a LightningModule adds three


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def partners(reference: Collection[str], candidate: Collection[str]) -> dict[str, str]:
    """Return the reference's name for each of the candidate's that has a partner.

    A wrapper of the user's own adds a prefix to one side. It is dropped if most names then pair.
    """
    theirs, ours = _by_plain_name(reference), _by_plain_name(candidate)
    options = [("", ""), (_shared_prefix(theirs), _shared_prefix(ours))]
    options += [(prefix, "") for prefix in _frequent_prefixes(theirs)]
    options += [("", prefix) for prefix in _frequent_prefixes(ours)]
    plain, *others = (_paired(theirs, ours, *prefixes) for prefixes in options)
    best = max(others, key=len)
    is_most = 2 * len(best) > min(len(theirs), len(ours))
    return best if is_most and len(best) > len(plain) else plain


def _by_plain_name(names: Collection[str]) -> dict[str, str]:
    """A name stays as it is if another would become the same."""
    counts = Counter(map(without_wrappers, names))
    return {plain if counts[plain := without_wrappers(n)] == 1 else n: n for n in names}


def _paired(
    theirs: dict[str, str], ours: dict[str, str], their_prefix: str, our_prefix: str
) -> dict[str, str]:
    return {
        name: theirs[other]
        for plain, name in ours.items()
        if plain.startswith(our_prefix)
        and (other := their_prefix + plain.removeprefix(our_prefix)) in theirs
    }


def _shared_prefix(names: Collection[str]) -> str:
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return "".join(f"{parts[0]}." for parts in takewhile(lambda own: len(set(own)) == 1, columns))


def _frequent_prefixes(names: Collection[str]) -> list[str]:
    counts = Counter(
        ".".join(parts[:length]) + "."
        for parts in (name.split(".") for name in names)
        for length in range(1, min(len(parts), _LONGEST_PREFIX + 1))
    )
    return [prefix for prefix, count in counts.items() if 2 * count > len(names)]
