# Each target installs what it needs, into .venv and .tools.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
# The tests start hundreds of processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-install install-vllm test-vllm drills test-browser test-deploy test-image

demo: .venv/installed
	$(BIN)/oomwatch demo $(if $(STORY),--story $(STORY))

# More workers than a small machine has cores: the daemon's tests mostly wait.
test: .venv/installed-dev
	$(PYTEST) -n 3 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-install: .venv/installed-dev
	$(PYTEST) -m install

# The newest vLLM, or the versions in VLLM. Each takes up to 11 GB.
install-vllm: .venv/installed-dev
	$(BIN)/python tests/support/install_vllm.py $(VLLM)

test-vllm: install-vllm
	$(PYTEST) -m vllm -rx --durations 10

# ONLY picks drills by name, as pytest's -k does. RECORD=1 saves each drill's recording.
drills: VLLM ?= 0.35.0 0.19.0 0.6.3.post1
drills: install-vllm
	$(PYTEST) -m drill -rxP -k '($(or $(ONLY),drills)) and ($(subst $() , or ,$(strip $(VLLM))))'

# Needs chromium on PATH.
test-browser: .venv/installed-dev
	$(PYTEST) -m browser

# Needs Debian, Node.js and micromamba.
test-deploy: .venv/installed-dev
	bash .ci/install-deploy-tools
	$(PYTEST) -m deploy

# Needs Debian and root.
test-image: .venv/installed-dev
	command -v buildah >/dev/null && command -v mmdebstrap >/dev/null || { apt-get update -qq && \
	  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends buildah mmdebstrap >/dev/null; }
	$(PYTEST) -m image

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
