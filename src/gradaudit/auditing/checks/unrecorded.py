"""Parts of the graph that the recording did not see."""

from collections.abc import Iterator

from gradaudit.auditing.analysis import Analysis
from gradaudit.auditing.blame.cause import Cause

_MOST_NAMED = 3


def check_unrecorded(analysis: Analysis) -> Iterator[Cause]:
    names = sorted(analysis.tape.unrecorded)
    if names:
        analysis.unchecked.mark(
            f"the gradient of {', '.join(names[:_MOST_NAMED])}: part of its graph was built before "
            "the recording began, in another thread or from earlier weights"
        )
    return iter(())
