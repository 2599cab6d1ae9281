PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# mypy, import-linter and editors cannot follow setuptools' package-dir, so they read this tree.
LINKS := build/links

# The tests start hundreds of managers, and each would compile the whole source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint links lock bench smoke

demo: $(READY)
	$(BIN)/tollhouse demo $(ARGS)

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 4 $(ARGS)

lint: $(READY) links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(LINKS) && $(CURDIR)/$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml -p tollhouse
	cd $(LINKS) && $(CURDIR)/$(BIN)/lint-imports --no-cache $(CURDIR)/pyproject.toml

# Needs wrk, nginx and Caddy.
bench: $(READY)
	$(BIN)/python -m bench $(ARGS)

# Needs a Docker engine, with Compose.
smoke: $(READY)
	$(BIN)/python deploy/smoke.py

links:
	@mkdir -p $(LINKS)/tollhouse
	@find $(LINKS)/tollhouse -xtype l -delete
	@ln -sfn $(addprefix $(CURDIR)/,wire manifest attestation sandbox proxy $(wildcard tollhouse/*)) $(LINKS)/tollhouse/

# Needs uv.
LOCK := uv pip compile -q pyproject.toml --universal --python-version 3.11 --generate-hashes --no-header
lock:
	$(LOCK) --all-extras --group dev -o requirements-dev.txt
	$(LOCK) --extra postgres --extra wasm -c requirements-dev.txt -o requirements.txt

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --require-hashes -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	@touch $@
