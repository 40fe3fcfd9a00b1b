PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-all test-page test-lowest test-platforms lint bench

demo: $(VENV)/.has-test  ## Train a small GPT-2 and sample from it, in under two minutes
	$(BIN)/tinygrad-gpt train --preset mini --vocab-size 4096 --minutes 1.25

test: $(VENV)/.has-test  ## The quick tests: no torch and no downloads
	$(BIN)/python $(PYTEST) -m "not slow and not peers"

test-all: $(VENV)/.has-browser $(VENV)/.has-peers $(VENV)/.has-cuda-checks  ## Also the slow tests, and those against torch and transformers
	$(BIN)/python $(PYTEST) $(PYTEST_ARGS)

# On Debian: apt-get install chromium chromium-driver firefox-esr webkit2gtk-driver xvfb. Firefox also needs geckodriver
# on PATH, which conda-forge has. A browser that is missing is skipped. The other targets default to Chromium alone.
test-page: BROWSERS ?= chromium firefox webkit
test-page: $(VENV)/.has-browser  ## The inspector's page in three browsers, on more screens and with GPT-2: a quarter of an hour
	BROWSERS="$(BROWSERS)" EVERY_SCREEN=1 $(BIN)/python -m pytest tests/analysis/test_page_*.py $(PYTEST_ARGS)

# These reach every dependency, in a part of the time. For all the quick tests, set LOWEST_TESTS=tests
LOWEST_TESTS ?= tests/text tests/models tests/cli tests/tensor tests/training/test_earlier_files.py tests/training/test_resume.py

test-lowest: $(VENV)/.has-uv  ## Quick tests on the lowest versions that pyproject.toml allows
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/lowest
	$(BIN)/uv pip install --quiet --python $(VENV)/lowest --resolution lowest-direct --only-binary :all: --editable ".[test]"
	$(VENV)/lowest/bin/python $(PYTEST) -m "not slow and not peers" $(LOWEST_TESTS)

test-platforms: $(VENV)/.has-uv  ## A short run for Arm under qemu and for Windows under Wine, on x86-64 Debian: a quarter of an hour
	UV=$(abspath $(BIN))/uv tests/platforms/run $(abspath $(VENV))/platforms $(PLATFORMS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-peers
	$(BIN)/python -m bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[test,$*]"
	touch $@
