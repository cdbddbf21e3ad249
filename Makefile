# Each target makes the virtual environment that it needs.
PYTHON ?= python3
DEV := .venv/bin

.PHONY: run test lint

run: .venv-run/installed
	.venv-run/bin/objectives train ppo $(ARGS)

test: .venv/installed
	$(DEV)/python -m pytest -n 2 $(ARGS)

lint: .venv/installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy

.venv/installed: EXTRA := dev
.venv-run/installed: EXTRA := train
%/installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet -c constraints.txt -e ".[$(EXTRA)]"
	touch $@
