PYTHON ?= python3
BIN := .venv/bin
export BIGGAE_DATA

.PHONY: demo test test-avx2 lint reference gpu-check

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

# Fails where torch sees no GPU, so that skipped tests cannot pass for a check.
gpu-check: .venv/.installed-dev
	$(BIN)/python -c "import torch; print(torch.cuda.device_count(), 'x', torch.cuda.get_device_name())"
	$(BIN)/pytest -m cuda
	BIGGAE_DEVICE=cuda BIGGAE_RESULTS=results/cuda $(BIN)/python -m benchmarks.speed throughput table

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/.installed
