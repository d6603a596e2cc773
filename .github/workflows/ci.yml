name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      AGENTLAB_CHROMIUM: /usr/bin/google-chrome
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          # The last version is the default. .ci/run also replays the notebooks on 3.14.
          python-version: |
            3.14
            3.11
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/agentlab
          key: models-${{ hashFiles('agentlab/models/local/*.py') }}
      - run: bash .ci/run
