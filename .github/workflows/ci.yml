name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm # the newest Python that DGL has a wheel for
    timeout-minutes: 30
    env:
      BIGGAE_DATA: /tmp/data
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: Fetch Cora, for the tests of real graphs
        run: make .venv/.installed-dev && .venv/bin/biggae dataset cora -o "$BIGGAE_DATA/cora"
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: api-reference
          path: build/reference
