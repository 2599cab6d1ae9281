PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# mypy, import-linter and editors cannot follow setuptools' package-dir, so they read this tree.
LINKS := build/links

.PHONY: demo test lint links lock bench smoke image image-test

demo: $(READY)
	$(BIN)/tollhouse demo $(ARGS)

# Many tests wait, so it takes five processes to fill two cores. Each file keeps to one of them.
test: $(READY)
	$(BIN)/pytest -n 5 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(READY) links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(LINKS) && $(CURDIR)/$(BIN)/mypy --config-file $(CURDIR)/pyproject.toml -p tollhouse -p deploy.image
	cd $(LINKS) && $(CURDIR)/$(BIN)/lint-imports --no-cache $(CURDIR)/pyproject.toml

# Needs wrk, nginx and Caddy.
bench: $(READY)
	$(BIN)/python -m bench $(ARGS)

# Needs a Docker engine, with Compose.
smoke: $(READY)
	$(BIN)/python deploy/smoke.py

# Needs root and mmdebstrap. ARGS=--help lists the options.
image: $(READY)
	$(if $(CONFIG),,$(error name the config, as in: make image CONFIG=tollhouse.toml))
	$(BIN)/python -m deploy.image "$(CONFIG)" $(ARGS)

# Also needs QEMU, OVMF, swtpm, docker-registry and a static busybox.
image-test: $(READY)
	$(BIN)/pytest tests/image/boots.py -v --durations 0 --timeout 1800 $(ARGS)

links:
	@mkdir -p $(LINKS)/tollhouse $(LINKS)/deploy
	@ln -sfn $(CURDIR)/deploy/image $(LINKS)/deploy/
	@find $(LINKS)/tollhouse -xtype l -delete
	@ln -sfn $(addprefix $(CURDIR)/,wire manifest attestation sandbox tokens proxy $(wildcard tollhouse/*)) $(LINKS)/tollhouse/

# Needs uv.
LOCK := uv pip compile -q --universal --python-version 3.11 --generate-hashes --no-header
BUILD_REQUIRES := $(PYTHON) -c 'import sys, tomllib; \
	print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' <pyproject.toml
lock:
	$(LOCK) pyproject.toml --all-extras --group dev -o requirements-dev.txt
	$(LOCK) pyproject.toml --extra postgres --extra wasm -c requirements-dev.txt -o requirements.txt
	$(BUILD_REQUIRES) | $(LOCK) - -c requirements-dev.txt -o requirements-build.txt

# The lock is whole. Left to resolve an extra, an older pip asks for a newer release than is locked.
$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --require-hashes --no-deps -r requirements-dev.txt
	$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	@touch $@
