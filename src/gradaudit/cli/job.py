"""What all processes of one ``gradaudit run`` share, and how they come to know it."""

import base64
import os
import pickle
import zlib
from dataclasses import dataclass
from pathlib import Path

from gradaudit.cli.startup import sitecustomize
from gradaudit.comparing.launch import Launch
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.errors import UsageError
from gradaudit.report.report import Run
from gradaudit.watching.options import Action


@dataclass(frozen=True)
class Options:
    every: int | None = None
    max_memory: int | None = None
    action: Action | None = None
    trust: list[str] | None = None
    capture: Path | None = None

    def within(self, outer: "Options") -> "Options":
        """A run inside another takes from it the options that it does not set."""
        return Options(
            self.every or outer.every,
            self.max_memory or outer.max_memory,
            self.action or outer.action,
            self.trust or outer.trust,
            self.capture or outer.capture,
        )


@dataclass(frozen=True)
class Job:
    options: Options
    acceptance: Acceptance  # as read where the command was given: a child may start elsewhere
    run: Run
    root: int  # the process of the command
    rank: int | None  # of that process, if a launcher has started it
    folder: str  # where each process that trains keeps its own report
    outer_folder: str | None  # that of the run around this one
    json: str | None  # as the root has claimed it; None for a stream, which is the root's alone
    html: str | None

    def export(self) -> None:
        """Every Python that starts from now on joins the job."""
        variables = _own_variables(self, self.folder)
        try:
            os.environ.update(variables | sitecustomize.path_variables(os.environ))
        except ValueError as error:  # Windows limits the length of a variable
            raise UsageError(
                f"cannot pass the accept entries on to child processes: {error}; "
                'shorten their lists of parameters with patterns, such as "layers.*.bias"'
            ) from None
        sitecustomize.follow_subprocesses(variables)


def outer_job() -> Job | None:
    text = os.environ.get(sitecustomize.JOB_VARIABLE)
    job = decode(text) if text else None
    return job if isinstance(job, Job) else None


def variables_for(job: Job | Launch, folder: str) -> dict[str, str]:
    """Return what to add to an environment, so that each Python that starts in it joins the job."""
    return _own_variables(job, folder) | sitecustomize.path_variables(os.environ)


def decode(text: str) -> Job | Launch:
    job: Job | Launch = pickle.loads(zlib.decompress(base64.b64decode(text)))
    return job


def _own_variables(job: Job | Launch, folder: str) -> dict[str, str]:
    text = base64.b64encode(zlib.compress(pickle.dumps(job))).decode()
    return {sitecustomize.JOB_VARIABLE: text, sitecustomize.FOLDER_VARIABLE: folder}
