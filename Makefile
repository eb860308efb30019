PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
RUN ?= runs/demo

.PHONY: demo test lint bench clean

demo: $(VENV)/.base  ## Train DQN on CartPole. Run it again to resume.
	$(BIN)/replay train dqn_cartpole --base_dir="$(RUN)"

# Files run in their own order, so that the slow ones, which have few tests, do not come last.
test: lint  ## Lint, types and tests.
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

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
$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(VENV)/.base
	$(PIP) -e ".[$*]"
	$(PIP) --no-deps dopamine-rl==4.1.2
	@touch $@
