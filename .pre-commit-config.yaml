# The tools come from .venv, which make lint sets up, so they are the ones that CI runs.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^src/
        pass_filenames: false
      - id: imports
        name: direction of imports
        entry: .venv/bin/lint-imports
        language: system
        files: ^src/
        pass_filenames: false
