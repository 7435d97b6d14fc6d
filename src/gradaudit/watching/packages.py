"""The versions of the installed packages whose code has computed a loss."""

from collections.abc import Collection
from functools import cache
from importlib.metadata import packages_distributions, version

import torch

_distributions = cache(packages_distributions)  # it reads the files of every installed package


def versions_of(packages: Collection[str]) -> dict[str, str]:
    """Return each distribution's version, given the names under which they were imported."""
    names = {name for package in packages for name in _distributions().get(package, ())}
    versions = {name: version(name) for name in names} | {"torch": str(torch.__version__)}
    return dict(sorted(versions.items()))
