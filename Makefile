# Needs Python 3.11 or later and nothing else. Every target sets up what it needs first.
PYTHON ?= python3
VENV ?= .venv
BIN = $(abspath $(VENV))/bin
PIP_INSTALL = "$(BIN)/python" -m pip install --quiet --disable-pip-version-check --no-deps --no-compile

# Tests start many Python processes, and each would compile the same modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-slow lint docs reference soak test-floors test-postgres-versions test-surrealdb bench lock setup setup-floors

demo: setup
	cd examples/settlement && "$(BIN)/pytest" -n 2

# The linters, the core, the plugin's resets, and one of each way from a project to a server.
QUICK_TESTS = tests/core tests/meta tests/plugin/test_resets.py tests/postgres/test_reset.py \
	tests/adoption/test_init.py tests/contracts tests/egress/test_seal.py

quick: lint
	"$(BIN)/pytest" -n 2 -q -x -m "not slow and not soak" $(QUICK_TESTS)

test: setup
	"$(BIN)/coverage" run --branch --source=src/seamkit/core -m pytest -q tests/core
	"$(BIN)/coverage" report --fail-under=100 --show-missing --skip-covered
	"$(BIN)/pytest" -n 2 -m "not slow and not soak"

test-slow: setup
	"$(BIN)/pytest" -n 2 -m "slow and not soak"

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	"$(BIN)/seamkit" lint tests

docs: setup
	"$(BIN)/sphinx-build" --quiet --fresh-env --fail-on-warning --doctree-dir dist/doctrees docs dist/docs

reference: setup
	"$(BIN)/python" docs/make_reference.py
	"$(BIN)/python" tests/support/surface.py > tests/meta/public_surface.txt

soak: setup
	"$(BIN)/pytest" -m soak

# The oldest release of each dependency. Not of schemathesis, whose floor is what the lock has, and
# which needs a later pytest.
FLOORS = $(abspath $(VENV))-floors
FLOOR_EXTRAS = postgres redis s3 kafka surrealdb mysql mongodb rabbitmq tls
FLOOR_TESTS ?= tests/conformance/test_conformance.py::test_service_conforms \
	tests/cli/test_run.py tests/gates/test_report.py tests/plugin/test_resets.py \
	tests/adoption/test_init.py tests/providers/test_compose_profiles.py

# Each driver on the native provider, and a sample of each other library's uses.
test-floors: setup-floors
	"$(FLOORS)/bin/pytest" -n 2 -p no:cacheprovider \
		-k "not bridge and not -compose" $(FLOOR_TESTS)

setup-floors: $(FLOORS)/.installed

$(FLOORS)/.installed: pyproject.toml | setup
	"$(BIN)/uv" venv --quiet --clear --python "$(BIN)/python" "$(FLOORS)"
	"$(BIN)/uv" pip install --quiet --native-tls --python "$(FLOORS)" --resolution lowest-direct \
		--requirements pyproject.toml --group floors $(addprefix --extra ,$(FLOOR_EXTRAS))
	"$(BIN)/uv" pip install --quiet --native-tls --python "$(FLOORS)" --no-deps --editable .
	touch $@

# `make test` has the default version, which is 17.
test-postgres-versions: setup
	for version in 14 15 18; do \
		SEAMKIT_TEST_POSTGRES_VERSION=$$version "$(BIN)/pytest" -n 2 -m "not slow and not soak" tests/postgres || exit; \
	done

# Needs cargo, and ten minutes or more for the first build. The build starts from the lock file
# inside the server's crate, which `cargo info` unpacks: the newest dependencies may not compile.
test-surrealdb: export CARGO_TARGET_DIR ?= $(CURDIR)/tests/surrealdb/server/target
test-surrealdb: setup
	cargo info --quiet surrealdb-server@3.3.5 >/dev/null
	cp "$$(ls "$${CARGO_HOME:-$$HOME/.cargo}"/registry/src/*/surrealdb-server-3.3.5/Cargo.lock | head -n 1)" \
		tests/surrealdb/server/
	cargo build --manifest-path tests/surrealdb/server/Cargo.toml
	PATH="$(abspath $(CARGO_TARGET_DIR))/debug:$$PATH" \
		"$(BIN)/pytest" tests/surrealdb tests/conformance -k surrealdb

bench: setup
	"$(BIN)/python" -m benchmarks

# Without a header or annotations, the lock holds names, versions and hashes only.
lock: setup
	"$(BIN)/uv" pip compile pyproject.toml --quiet --native-tls --all-extras --group dev --universal \
		--python-version 3.11 --generate-hashes --no-header --no-annotate -o requirements-dev.lock

setup: $(VENV)/.installed

$(VENV)/.installed: requirements-dev.lock pyproject.toml | $(VENV)/bin/python
	"$(BIN)/python" -m ensurepip >/dev/null
	$(PIP_INSTALL) --require-hashes -r requirements-dev.lock
	$(PIP_INSTALL) --no-build-isolation --editable .
	touch $@

$(VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }
