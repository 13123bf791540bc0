PYTHON ?= python$(shell cat .python-version)
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo lint check test test-gcm test-gpu
# Three workers even on two cores, since the one with the tests of SLURM mostly waits.
PYTEST = OMP_NUM_THREADS=1 .venv/bin/pytest -n 3 --dist loadfile --no-loadscope-reorder

demo: .venv/installed
	.venv/bin/snakemake figures/pareto.pdf --config preset=demo

check: lint
	$(PYTEST) -m 'not slow'

# The tests start hundreds of processes, which may not be allowed to write bytecode.
test: lint
	.venv/bin/python -m compileall -q otter
	$(PYTEST)

# CI runs it last, so that the other tests run without the many packages that the extra brings.
test-gcm: .venv/installed
	.venv/bin/pip install --quiet -c constraints.txt -e '.[gcm]'
	.venv/bin/python -c 'import jcm'
	.venv/bin/pytest tests/data/synthetic/test_speedy.py

# Under ten minutes. It writes results/gpu-report.md.
test-gpu: .venv/installed
	.venv/bin/python -m tests.gpu_report

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy --num-workers auto
	.venv/bin/lint-imports
	.venv/bin/snakefmt --check Snakefile rules
	.venv/bin/snakemake --lint --config preset=demo

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -c constraints.txt -e '.[test]'
	@# A peer for the tests. Its own dependencies would pin fsspec.
	.venv/bin/pip install --quiet --no-deps the_well==1.2.0 einops==0.8.2
	touch $@
