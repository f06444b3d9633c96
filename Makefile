PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS := .venv-peers

# Each worker keeps to neighbouring tests, which share compiled code and a Ray cluster.
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal

# Something of every layer, and nothing that starts Ray or a second TensorFlow.
QUICK := \
	tests/agents/test_changes.py \
	tests/agents/test_learning.py::test_it_balances_the_pole[PPO] \
	tests/agents/test_learning.py::test_it_swings_the_pendulum_up[SAC] \
	tests/cli/test_arguments.py \
	tests/cli/test_plot.py \
	tests/cli/test_sweep.py::test_the_table_has_students_interval_of_the_last_evaluations \
	tests/compiler/test_gradients.py \
	tests/compiler/test_routines.py \
	tests/distributed/test_cluster.py::test_an_address_needs_a_port \
	tests/executors \
	tests/experience/test_returns.py \
	tests/experience/test_vector.py \
	tests/export/test_header.py \
	tests/graphs/test_graph.py \
	tests/policies/test_stochastic.py \
	tests/test_checkpoints.py \
	tests/test_gradcheck.py \
	tests/test_interface.py \
	tests/test_spaces.py \
	tests/training/test_runs.py \
	tests/updaters

.PHONY: demo check test test-all lint docs generate bench

demo: $(VENV)/.base
	@$(BIN)/python examples/demo.py

check: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) $(QUICK)

# Dozens of processes import symrl, and under PYTHONDONTWRITEBYTECODE each would compile it anew.
test test-all: $(VENV)/.dev
	$(BIN)/python -m compileall -q symrl
	$(PYTEST) $(if $(filter test,$@),-m "not slow")

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

generate: $(VENV)/.dev
	$(BIN)/python tools/generate.py

bench: $(VENV)/.dev $(PEERS)/.installed
	$(BIN)/python benchmarks/speed.py --peers $(PEERS)/bin/python $(if $(BEFORE),--before $(BEFORE)) \
		$(if $(CASES),$(CASES),--picture docs/speed.png)
	$(if $(CASES),,$(BIN)/python benchmarks/native.py)
	$(if $(CASES),,$(BIN)/python benchmarks/graph_loop.py --peers $(PEERS)/bin/python)
	$(if $(CASES),,$(BIN)/python benchmarks/time_to_target.py --peers $(PEERS)/bin/python)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	@echo "Installing symrl and TensorFlow into $(VENV); this takes a few minutes, once."
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@touch $@ $(VENV)/.base

$(PEERS)/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	@touch $@
