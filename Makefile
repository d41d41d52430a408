PYTHON ?= python3
BIN := .venv/bin
export BIGGAE_DATA

.PHONY: demo test test-avx2 lint reference triton-check gpu-check slurm-check

demo: .venv/.installed
	$(BIN)/biggae dataset synthetic -o demo --nodes 5000 --edges 6000 --communities 250 --features 1024
	$(BIN)/biggae fit demo/edges.parquet --nodes demo/nodes.parquet -o demo/embeddings.parquet
	@echo "The embeddings are in demo/embeddings.parquet"

test: .venv/.installed-dev
	$(BIN)/pytest -n 2

# Without AVX-512, as on most processors, the kernels read and write rows in another way.
test-avx2: .venv/.installed-dev
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+fma,+bmi,+bmi2 \
		$(BIN)/pytest -m hypothesis tests/test_twins.py tests/test_shards.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.installed-dev
	$(BIN)/python docs/reference.py build/reference

# For an A100 and an H100. It needs no GPU.
triton-check: .venv/.installed-dev
	$(BIN)/python -m tests.compile_triton 80 90

# It installs nothing, and takes .venv's Python if there is one. It fails where torch sees no GPU,
# so that skipped tests cannot pass for a check. A failed test does not cost the figures.
gpu-check: PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(PYTHON) -c "import torch; print(torch.cuda.device_count(), 'x', torch.cuda.get_device_name())"
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 -m 'cuda or hypothesis' \
		tests/test_cuda.py tests/test_twins.py; tests=$$?; \
	BIGGAE_DEVICE=cuda $(PYTHON) -m benchmarks.gpu race steps job && exit $$tests

# As root, with Debian's slurm-wlm, munge and iproute2. No other Slurm on the machine is touched.
slurm-check: .venv/.installed-dev
	unshare --net --uts $(BIN)/pytest tests/check_slurm.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/.installed
