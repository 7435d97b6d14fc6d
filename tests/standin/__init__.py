"""A second device for a CPU build of torch, which poses as ``cuda`` or ``mps``. See README.md."""

from tests.standin.build import BuildError, UnavailableError
from tests.standin.controls import QUIRKS, card, check_quirks, counted, quirks
from tests.standin.installation import POSES, install
from tests.standin.native import is_installed

__all__ = [
    "POSES",
    "QUIRKS",
    "BuildError",
    "UnavailableError",
    "card",
    "check_quirks",
    "counted",
    "install",
    "is_installed",
    "quirks",
]
