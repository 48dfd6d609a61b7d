PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
LOWEST := build/lowest
PEERS := build/peers
ROBOTS := build/robots
D3RLPY := build/d3rlpy
C_CODE := setup.py ding_like/capture/probes.c $(wildcard ding_like/capture/kernels/*.[ch])

.PHONY: run test test-slow test-cluster test-spawn test-lowest lint learn learn-offline bench bench-gpu soak fuzz

run: .venv/installed
	cd ding_like/example && $(BIN)/ditask --package . --main ppo.main --parallel-workers 4 --topology mesh

# Hundreds of processes import the package, and PYTHONDONTWRITEBYTECODE would have each of them compile it.
test: lint
	$(BIN)/python -m compileall -q ding_like tests
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'not slow'

test-slow: .venv/installed-all
	$(BIN)/python -m compileall -q ding_like tests
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m slow

test-cluster: .venv/installed-all
	tests/cluster/run $(BIN)/pytest tests/cluster

test-spawn: .venv/installed-all
	DITASK_START_METHOD=spawn $(BIN)/pytest --numprocesses 2 tests/framework tests/system tests/entry

# The tests that lean most on the dependencies. torch is not lowered: see tests/lowest.py.
test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest --numprocesses 2 -W ignore::DeprecationWarning \
		tests/config tests/data tests/run tests/values \
		tests/envs/test_families.py tests/envs/test_native.py tests/entry/test_cli.py tests/entry/test_loading.py \
		tests/entry/test_watching.py tests/framework/parallel/test_runner.py tests/compat/test_scripts.py

lint: .venv/installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

learn: .venv/installed-all $(ROBOTS)/installed
	$(BIN)/python benchmarks/learn.py

learn-offline: .venv/installed-all $(D3RLPY)/installed
	$(BIN)/python benchmarks/offline.py $(D3RLPY)/bin/python

bench: .venv/installed-all $(PEERS)/installed $(D3RLPY)/installed
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/peers.py $(PEERS)/bin/python
	$(BIN)/python benchmarks/tensor_envs.py $(PEERS)/bin/python
	$(BIN)/python benchmarks/limits.py
	$(BIN)/python benchmarks/several_agents.py $(PEERS)/bin/python
	$(BIN)/python benchmarks/offline.py $(D3RLPY)/bin/python --speed
	$(BIN)/python benchmarks/own_code.py
	$(BIN)/python benchmarks/update.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/collectors.py
	$(BIN)/python benchmarks/learners.py
	$(BIN)/python benchmarks/events.py
	$(BIN)/python benchmarks/env_steps.py
	$(BIN)/python benchmarks/saves.py

bench-gpu: .venv/installed-all $(PEERS)/installed
	$(BIN)/python benchmarks/update.py --device cuda --rounds 3
	$(BIN)/pytest --numprocesses 4 -m gpu
	$(BIN)/python benchmarks/speed.py --device cuda --rounds 1 --only ppo-wide sac ppo-atari
	$(BIN)/python benchmarks/tensor_envs.py $(PEERS)/bin/python --device cuda --rounds 2

soak: .venv/installed
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/exact.py
	$(BIN)/python benchmarks/layouts.py

fuzz: .venv/installed
	$(PIP) --editable '.[fuzz]'
	$(BIN)/python benchmarks/fuzz.py -max_total_time=120

.venv/installed: pyproject.toml constraints.txt $(C_CODE)
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

.venv/installed-all: .venv/installed
	$(PIP) --editable '.[all]'
	touch $@

$(PEERS)/installed: constraints.txt
	$(PYTHON) -m venv --clear $(PEERS)
	$(PEERS)/bin/pip install --quiet --constraint constraints.txt sb3-contrib sbx-rl rltools rsl-rl-lib 'gymnasium[mujoco]' benchmarl mpe2
	touch $@

# d3rlpy pins Gymnasium 1.0.
$(D3RLPY)/installed: constraints.txt
	$(PYTHON) -m venv --clear $(D3RLPY)
	$(D3RLPY)/bin/pip install --quiet --constraint constraints.txt d3rlpy mujoco imageio
	touch $@

# Gymnasium-Robotics 1.4.2 fails with MuJoCo 4.
$(ROBOTS)/installed: .venv/installed
	$(PYTHON) -m venv --clear $(ROBOTS)
	$(ROBOTS)/bin/pip install --quiet --constraint constraints.txt --editable .
	$(ROBOTS)/bin/pip install --quiet gymnasium-robotics==1.4.2 mujoco==3.11.0
	touch $@

# Box2D by its own name, since an old Gymnasium's extra would build it with swig.
$(LOWEST)/installed: pyproject.toml constraints.txt tests/lowest.py $(C_CODE)
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python tests/lowest.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --constraint constraints.txt --constraint $(LOWEST)/constraints.txt \
		--editable '.[atari,gym,mujoco,ray,video]' Box2D hypothesis pytest pytest-timeout pytest-xdist
	touch $@
