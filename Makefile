# Every target sets up .venv first. With PYTHON=... it uses that interpreter as it is.
TORCH ?= torch==2.13.0
ifeq ($(origin PYTHON),undefined)
PYTHON := .venv/bin/python
SETUP := .venv/.ready
endif

NEWEST_TRANSFORMERS := 5.27.1

.PHONY: demo test test-newest zoo lint bench figures fuzz sanitize

demo: $(SETUP)
	$(PYTHON) -m torch_tileops demo

test: $(SETUP)
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 $(ARGS)

# The tests of `patch` on the newest Transformers that we allow. `make test` has the oldest.
test-newest: $(SETUP)
	$(PYTHON) -m pip install -q --upgrade --target build/newest transformers==$(NEWEST_TRANSFORMERS)
	PYTHONPATH=build/newest:$$PYTHONPATH $(PYTHON) -m pytest -q -n auto --maxprocesses 8 \
	  $(addprefix test/integrations/patching/test_,binding.py experts.py families.py grouped_keys.py \
	    logits.py loss.py masks.py mlps.py rope.py sampling.py zoo.py) $(ARGS)

# Compares every model type of Transformers, patched and not.
zoo: $(SETUP)
	PYTHONPATH=.:test:$$PYTHONPATH $(PYTHON) -m integrations.patching.zoo $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'import clang_format; clang_format.clang_format()' --dry-run -Werror csrc/*

bench: $(SETUP)
	$(PYTHON) -m benchmarks $(ARGS)

figures: $(SETUP)
	$(PYTHON) -m benchmarks all --record

fuzz: $(SETUP)
	PYTHONPATH=.:test:$$PYTHONPATH $(PYTHON) -m fuzz $(ARGS)

# Without the caching allocator, every tensor ends where the sanitizer thinks it does. CuTeDSL
# probes the driver with calls that fail, which are no errors of ours.
TOOLS ?= memcheck racecheck synccheck
sanitize: $(SETUP)
	for tool in $(TOOLS); do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTHONPATH=.:test:$$PYTHONPATH compute-sanitizer --tool $$tool \
	    --error-exitcode 1 --target-processes all --report-api-errors no \
	    --kernel-name kns=tileops_ \
	    $(PYTHON) -m fuzz.sanitize $(ARGS) || exit; \
	done

.venv/.ready: pyproject.toml setup.py
	python3 -m venv .venv
	$(PYTHON) -m pip install -q '$(TORCH)' -e '.[test,lint]'
	touch $@
