PYTHON ?= python3
NEWEST_VERSION := 3.14
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
NOTEBOOKS := $(sort $(wildcard notebooks/*.ipynb))
ifneq ($(wildcard ../shared/datasets),)
export AGENTLAB_DATASETS ?= $(abspath ../shared/datasets)
endif

.PHONY: run lab test quick browser lint validate validate-newest notebooks bench constraints

run: .venv/.run  ## Replay the expense study, print the comparison and write a report
	$(BIN)/agentlab run notebooks/01_expenses.ipynb $(ARGS)

lab: .venv/.lab  ## Open the tutorial in JupyterLab
	$(BIN)/jupyter lab notebooks/00_start_here.ipynb --ServerApp.root_dir=. $(ARGS)

test: lint validate  ## Everything but the browser
	$(BIN)/pytest -n 2 -m "not browser"

quick: lint  ## For daily work: no kernel, wheel or real model
	$(BIN)/pytest -n 2 -m "not browser and not slow"

browser: .venv/.test  ## The dashboard and report in real JupyterLab and Chromium
	$(BIN)/pytest -m browser

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

validate: .venv/.test  ## Each notebook's saved outputs match a replay of its recording
	AGENTLAB_MODE=replay $(BIN)/pytest --nbval --nbval-current-env -n 2 --dist loadscope -rs notebooks
	$(BIN)/agentlab prune --check $(NOTEBOOKS)

validate-newest: .venv-newest/.ready  ## The same replay on the newest supported Python
	AGENTLAB_MODE=replay .venv-newest/bin/python -m pytest --nbval --nbval-current-env -n 2 --dist loadscope -rs notebooks

.venv-newest/bin/python:
	if python$(NEWEST_VERSION) -V >/dev/null 2>&1; then python$(NEWEST_VERSION) -m venv .venv-newest; \
	else micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-newest" --channel conda-forge python=$(NEWEST_VERSION) pip; fi

.venv-newest/.ready: pyproject.toml constraints.txt | .venv-newest/bin/python
	.venv-newest/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[mcp,embeddings,classifier,excel,frameworks,test]"
	@touch $@

notebooks: .venv/.test  ## Record what is missing, save the outputs and drop unused rows
	for notebook in $(NOTEBOOKS); do \
	  $(BIN)/agentlab run $$notebook && $(BIN)/agentlab run --mode replay --save $$notebook || exit; \
	done
	$(BIN)/agentlab prune $(NOTEBOOKS)

bench: .venv-bench/.ready  ## Time agentlab beside its peers; ARGS="--only loop" picks a part
	.venv-bench/bin/python benchmarks/harness.py $(ARGS)
ifndef ARGS
	.venv-bench/bin/python benchmarks/scale.py 2 50000 1
	.venv-bench/bin/python benchmarks/engine.py
	.venv-bench/bin/python benchmarks/memory.py
	.venv-bench/bin/python benchmarks/audit.py
endif

# Apart from .venv, as the peers need not agree with constraints.txt.
.venv-bench/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python -m pip install --quiet --editable ".[bench]"
	@touch $@

constraints:  ## Pin the versions that .venv holds
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools > constraints.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "agentlab needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run: EXTRAS =
.venv/.lab: EXTRAS = [local,mcp,embeddings,classifier,excel]
.venv/.test: EXTRAS = [local,mcp,embeddings,classifier,excel,parquet,otel,dask,frameworks,test]
.venv/.run .venv/.lab .venv/.test: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".$(EXTRAS)"
	@touch $@
