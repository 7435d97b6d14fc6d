"""Makes the user's text safe to show."""

import re

from gradaudit.report.home_folder import with_tilde

_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Prepare text for any view: hide the home folder, and escape what could steer a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), with_tilde(text))
