"""The other processes of a job, as the monitor sees them. ``distributed/`` has the real ones."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from torch import Tensor

from gradaudit.auditing.examination import Examination
from gradaudit.live.listeners import TensorListener
from gradaudit.live.recording import LiveRecording
from gradaudit.live.tracked import Tracked
from gradaudit.report.report import Report
from gradaudit.tape.memory.budget import MemoryBudget
from gradaudit.tape.record.builder import NameOf
from gradaudit.tape.record.view import TapeView
from gradaudit.torch_api.autograd_graph import Graph
from gradaudit.watching.events import Backward
from gradaudit.watching.optimizers import Reach, WatchedOptimizer
from gradaudit.watching.rules.rule import Result
from gradaudit.watching.step_record import StepRecord
from gradaudit.watching.verdict import Decision


class Peers:
    """A process that trains alone has none, so each of these methods does nothing."""

    # Whether ``.grad`` holds only what this process's backward delivered, and no average.
    grad_is_own = True
    job: str | None = None  # a name that all of its processes have, and no others

    def refreshed(self) -> "Peers":
        """Return the peers as they are now. A process may join a job at any time."""
        return self

    def new_recording(
        self, name_of: NameOf, budget: MemoryBudget, listener: TensorListener
    ) -> LiveRecording:
        return LiveRecording(name_of, budget, listener)

    def before_backward(
        self,
        graph: Graph,
        recording: LiveRecording | None,
        hooks: ExitStack,
        until_audited: ExitStack,
    ) -> Tensor | None:
        """Begin to observe a backward. Return its loss scale, if the job keeps that itself.

        ``hooks`` is closed when the backward has run, and ``until_audited`` after its audit.
        """
        return None

    def before_inner_backward(self, graph: Graph) -> None:
        """Observe a backward that runs inside that one."""

    def reach_of(self, graph: Graph, reached: list[Tracked]) -> Reach | None:
        """Return what a backward has reached, if the job keeps its gradients out of ``.grad``."""
        return None

    def why_terms_cannot_be_cut(self, view: TapeView) -> str | None:
        return None

    def why_no_second_call(self) -> str | None:
        """Return why this process cannot call the models again on its own, if it cannot."""
        return None

    def join_audit(
        self,
        examination: Examination,
        view: TapeView,
        optimizers: Sequence[WatchedOptimizer],
        step: int,
    ) -> None:
        """Take over the findings that only the whole job can judge, and audit with the others."""

    def after_backward(self, backward: Backward, reached: Sequence[Tracked]) -> None:
        """Keep what was seen of a backward, now that it and its audit are over."""

    def compare(self, record: StepRecord, results: list[Result]) -> list[Result]:
        """Before a step, revise what the rules have said of it by what the others say."""
        return results

    def vote(self, decision: Decision) -> Decision:
        """Return the decision that all processes take."""
        return decision

    def agree_on_capture(self, request: str | None, is_for_an_error: bool) -> str | None:
        """Return the request for a capture that all processes follow, if any has one."""
        return request

    def wait_for_capture(self, failure: str | None) -> str | None:
        """Wait until all have written their part. Return why one could not, if so."""
        return failure

    def merge(self, own: Callable[[], Report], is_patient: bool) -> Report:
        """Return the report of the whole job. A process that has failed waits for no other."""
        return own()
