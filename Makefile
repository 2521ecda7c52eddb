# Every target sets up .venv first. With PYTHON=... it uses that interpreter as it is.
TORCH ?= torch==2.13.0
ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
SETUP := .venv/.ready
endif

.PHONY: demo test lint bench

demo: $(SETUP)
	$(PYTHON) -m torch_tileops demo

test: $(SETUP)
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: $(SETUP)
	$(PYTHON) -m benchmarks $(ARGS)

.venv/.ready: pyproject.toml setup.py
	python3 -m venv .venv
	$(PYTHON) -m pip install -q '$(TORCH)' -e '.[test,lint]'
	touch $@
