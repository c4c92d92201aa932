name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install torch without CUDA, which the runner can't use
        run: |
          python3 -m venv .venv
          .venv/bin/pip install -q --no-compile torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - run: .ci/run
