"""Prints each dependency that has a lower bound in pyproject.toml, pinned to that bound."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if ">=" in requirement:
            print(requirement.replace(">=", "=="))
