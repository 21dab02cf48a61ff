name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # the gate compares with the commit before
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # torch's default Linux build brings gigabytes of CUDA, so its few tests are skipped here.
      - run: .ci/run
        env:
          EXTRAS: test
