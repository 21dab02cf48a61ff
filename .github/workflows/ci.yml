name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # JAX changes its dumps whether or not we change

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2 # the gate compares with the commit before
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      # torch's default Linux build brings gigabytes of CUDA, so its few tests are skipped here.
      - run: .ci/run
        env:
          EXTRAS: test,browser

  systems:
    strategy:
      fail-fast: false
      matrix:
        system: [macos-latest, windows-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: python -m pip install . pytest pytest-xdist safetensors xxhash
      - run: pytest -q -n auto tests/kernels tests/engine tests/literal tests/shape
      - run: python -P tests/digests.py
      - run: xlarray demo

  newest-jax:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: python -m pip install --upgrade . jax pytest
      - run: pytest -q tests/hlo/test_fresh_dumps.py tests/hlo/report
