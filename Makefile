STACK ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
# The installed uv, if it accepts pyproject.toml. Otherwise a private copy.
PRIVATE_UV := .uv/bin/uv
UV := $(shell uv python dir >/dev/null 2>&1 && command -v uv || echo $(PRIVATE_UV))
BIN := .venv/bin
# Three workers fill two cores, because multi-process tests spend part of their time waiting.
PYTEST := pytest -n 3 --dist worksteal
# uv installs no bytecode, and without it each process compiles PyTorch and TorchRec again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo lint pytest test test-slow test-gpu test-previous

# From /, because pyenv's python3 obeys .python-version and fails if that version is missing.
# uv's own installer serves a python3 that lacks venv or pip.
$(PRIVATE_UV):
	(cd / && python3 -m venv --clear "$(CURDIR)/.uv" && "$(CURDIR)/.uv/bin/pip" install --quiet uv) || \
		curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL=$(@D) sh

setup: $(filter $(PRIVATE_UV),$(UV))
	UV_PROJECT_ENVIRONMENT=.venv $(UV) sync --extra $(STACK) --extra serve --group torchrec
	$(BIN)/torchrec-ext doctor
	$(BIN)/python -W ignore -c "import torchrec_ext.training.run"

# Two ranks, unless there is exactly one GPU: NCCL needs a GPU for each rank.
demo: setup
	ranks=$$($(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)") && \
	$(BIN)/torchx run -s local_cwd torchrec_ext.train --config configs/simulator/demo.yaml \
		--out runs/demo-$$(date +%Y%m%d-%H%M%S) -j 1x$$ranks

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests start more ranks than a machine may have GPUs, so they run on CPU.
pytest: setup
	CUDA_VISIBLE_DEVICES= $(BIN)/$(PYTEST)

# Concurrently, because linting alone would leave a core idle.
test:
	$(MAKE) --no-print-directory -j2 lint pytest

# The tests that `make test` omits for time: AOTInductor, and further variants of whole jobs.
test-slow: setup
	CUDA_VISIBLE_DEVICES= $(BIN)/$(PYTEST) -m slow

# On CUDA and NCCL. One GPU is enough. It rewrites the GPU table of docs/performance.md.
test-gpu: setup
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU.'"
	$(BIN)/$(PYTEST) -k "cuda or test_triton_kernels"
	$(BIN)/python -m benchmarks.gpu
	$(BIN)/python benchmarks/run.py --write-docs

# TorchRec 1.8 on the oldest supported Python, in an environment of its own.
test-previous: $(filter $(PRIVATE_UV),$(UV))
	UV_PROJECT_ENVIRONMENT=.venv-previous $(UV) sync --python 3.12 --extra serve --group previous-$(STACK)
	.venv-previous/bin/torchrec-ext doctor
	CUDA_VISIBLE_DEVICES= .venv-previous/bin/$(PYTEST)
