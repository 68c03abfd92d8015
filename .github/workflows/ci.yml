name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # The last version listed becomes python3. .ci/run finds the newest by itself.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      - uses: mamba-org/setup-micromamba@v2  # For actionlint.
        with:
          micromamba-binary-path: /home/runner/.local/bin/micromamba
      - run: .ci/run

  macos:
    runs-on: macos-15  # An Arm machine.
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make test-core
