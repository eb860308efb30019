PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
RUN ?= runs/demo
LOWEST ?= build/lowest
TESTS ?= tests
# Files run in their own order, so that the slow ones, which have few tests, do not come last.
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all test-lowest lint bench clean

demo: $(VENV)/.base  ## Train DQN on CartPole. Run it again to resume.
	$(BIN)/replay train dqn_cartpole --base_dir="$(RUN)"

test: lint  ## Lint, types and the quick tests.
	$(PYTEST) -m "not slow"

test-all: test $(VENV)/.frameworks  ## Also the slow tests, and those with PyTorch, JAX or S3.
	$(PYTEST) -m slow -rsfE

test-lowest: $(LOWEST)/.floors  ## TESTS, on the oldest releases that setup.py allows.
	$(LOWEST)/bin/python -m pytest -q $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench  ## The buffer's benchmarks. Run them on an idle machine.
	$(BIN)/python -m benchmarks

clean:
	rm -rf $(VENV) build dist *.egg-info

$(VENV)/.base: setup.py
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV); the first time takes a few minutes."
	$(PIP) -e .
	@touch $@

# Dopamine is the oracle and a peer. Its replay modules need none of its many requirements.
$(VENV)/.dev $(VENV)/.frameworks $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(PIP) -e ".[$*]"
	$(PIP) --no-deps dopamine-rl==4.1.2
	@touch $@

# Each requirement is pinned to its floor, so floors that exclude each other fail to install.
$(LOWEST)/.floors: UV = VIRTUAL_ENV=$(LOWEST) $(LOWEST)/bin/uv --quiet pip
$(LOWEST)/.floors: setup.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(UV) compile setup.py --extra atari,offline,plot,ray,remote \
		--resolution lowest-direct --no-deps --output-file $(LOWEST)/floors.txt
	$(UV) install -e ".[dev]" --constraint $(LOWEST)/floors.txt
	$(UV) install --no-deps dopamine-rl==4.1.2
	@touch $@
