PYTHON ?= python3
INSTALL = -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable

# The tests start hundreds of processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-pythons fuzz lint bench clean

demo: .venv-demo/installed
	.venv-demo/bin/silofit demo --out out/demo --overwrite

# Three workers keep two cores busy, since many tests wait for the processes that they start.
test: .venv/installed
	.venv/bin/pytest --numprocesses 3 --dist worksteal

test-quick: .venv/installed
	.venv/bin/pytest --numprocesses 3 --dist worksteal -m "not thorough"

# The quick tests on the oldest and the newest Python. It needs micromamba.
test-pythons:
	.ci/pythons

# Draws tables and studies from the seeds SEED, SEED + 1 and so on, and compares their results with R's.
DRAWS ?= 200
SEED ?= 0
fuzz: .venv/installed
	OPENBLAS_NUM_THREADS=1 PYTHONPATH=tests .venv/bin/python -m generated.fuzz --draws $(DRAWS) --seed $(SEED)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

# ONLY="epoch rounds" picks benchmarks; docs/performance.md lists them.
bench: .venv/installed
	.venv/bin/python $(INSTALL) ".[bench]"
	.venv/bin/python -m benchmarks $(ONLY)

clean:
	rm -rf .venv .venv-demo out/demo

# The demo has a venv of its own, so that it does not wait for torch.
.venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(INSTALL) .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) ".[dev]"
	touch $@
