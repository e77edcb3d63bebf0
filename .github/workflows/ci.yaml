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
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7
      - run: make lint docs

  contracts:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7
      - run: make setup
      - run: ../../.venv/bin/seamkit contracts check --format github
        working-directory: examples/settlement

  pinned-images:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.14"]
    env:
      SEAMKIT_TEST_REQUIRE_DOCKER: "1"
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: sudo apt-get update && sudo apt-get install --yes docker-registry
      - run: make setup
      - run: .venv/bin/seamkit pin --check
      - name: The stack comes up with no Python
        run: |
          docker compose --profile integ up --wait
          docker compose --profile integ down --volumes
      - run: SEAMKIT_PROVIDER=native .venv/bin/seamkit fetch --all
      - run: make test
      - run: make test-slow
      - run: make demo

  nix:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - uses: cachix/install-nix-action@v31
      - run: nix develop --no-update-lock-file --command make demo test
