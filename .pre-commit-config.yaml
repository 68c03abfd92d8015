# The hooks run the tools in .venv, which `make lint` installs, so they agree with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, jupyter, markdown]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: ^jnd/_kernels/native/.*\.(cc|h)$
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy --strict jnd
        language: system
        files: ^(jnd/.*\.py|pyproject\.toml)$
        pass_filenames: false
      - id: lint-imports
        name: import rules
        entry: .venv/bin/lint-imports
        language: system
        files: ^(jnd/.*\.py|pyproject\.toml)$
        pass_filenames: false
