name: @NAME@

on:
  push:
    branches: [main, master]
  pull_request:

permissions:
  contents: read

jobs:
  integration:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    defaults:
      run:
        working-directory: @FOLDER@
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # the gate compares with the base branch
      - uses: actions/setup-python@v7
        with:
          python-version: "@PYTHON@"
      - name: Keep downloads and migrated templates
        uses: actions/cache@v6
        with:
          path: @CACHE@
          key: @KEY@-${{ hashFiles('.github/workflows/@KEY@.yaml', '**/pyproject.toml', '**/*.sql', '**/migrations/**', '**/versions/**') }}
          restore-keys: @KEY@-
      - name: Allow the seal
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install the project and seamkit
        run: |
          python -m venv .venv
          echo '*' > .venv/.gitignore
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
          . .venv/bin/activate
          command -v uv || pip install uv
          @INSTALL@
      @STEPS@
      - if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        run: seamkit gate --base "origin/$GITHUB_BASE_REF" --format github
      - if: ${{ !cancelled() }}
        run: seamkit report --html @REPORT@ >> "${GITHUB_STEP_SUMMARY:-/dev/null}"
      - name: Upload the report and the evidence
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: @KEY@
          path: @ARTIFACTS@
          include-hidden-files: true
