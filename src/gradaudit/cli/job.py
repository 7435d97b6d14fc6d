"""What all processes of one ``gradaudit run`` share, and how they come to know it."""

import base64
import os
import pickle
import subprocess
import tempfile
from dataclasses import dataclass

from gradaudit.cli.startup import sitecustomize
from gradaudit.report.acceptance import Acceptance
from gradaudit.report.report import Run
from gradaudit.watching.options import Action

# Waits in the background until its input is closed. It is no child of the script, which may wait.
_REMOVE_AT_END = 'trap "" HUP INT TERM; exec 3<&0; (read line <&3; command -p rm -rf -- "$0") &'


@dataclass(frozen=True)
class Options:
    every: int | None = None
    max_memory: int | None = None
    action: Action | None = None
    trust: list[str] | None = None

    def within(self, outer: "Options") -> "Options":
        """A run inside another takes from it the options that it does not set."""
        return Options(
            self.every or outer.every,
            self.max_memory or outer.max_memory,
            self.action or outer.action,
            self.trust or outer.trust,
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

    @staticmethod
    def decode(text: str) -> "Job":
        job: Job = pickle.loads(base64.b64decode(text))
        return job

    def export(self) -> None:
        """Every Python that starts from now on joins the job."""
        variables = {
            sitecustomize.JOB_VARIABLE: base64.b64encode(pickle.dumps(self)).decode(),
            sitecustomize.FOLDER_VARIABLE: self.folder,
        }
        os.environ.update(variables | sitecustomize.path_variables(os.environ))
        sitecustomize.follow_subprocesses(variables)


def outer_job() -> Job | None:
    text = os.environ.get(sitecustomize.JOB_VARIABLE)
    return Job.decode(text) if text else None


def new_folder() -> str:
    """A temporary folder that goes with this process, even if it is killed."""
    folder = tempfile.mkdtemp(prefix="gradaudit-")
    reading, _held_until_the_end = os.pipe()
    subprocess.run(
        ["/bin/sh", "-c", _REMOVE_AT_END, folder],
        stdin=reading,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(reading)
    return folder
