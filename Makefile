PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_PYTHON ?= python3.10
GPU_EXTRAS ?= gpu,tensorrt,tensorrt-rtx
FAST_TESTS := tests/core tests/runtime tests/test_docs.py tests/test_layout.py

.PHONY: demo test test-fast test-oldest lint gpu-check ptx

demo: $(VENV)/.installed-demo
	$(BIN)/czsl-export demo --force

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# Under a minute: what needs no training, export or download.
test-fast: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(FAST_TESTS)

# The runtime as JetPack 6 has it: Python 3.10, numpy 1.21 and no torch.
test-oldest: $(VENV)-oldest/.installed
	$(VENV)-oldest/bin/pytest tests/core tests/runtime

# Every step runs even if one fails. Each TensorRT gets a process of its own.
gpu-check: $(VENV)-gpu/.installed
	status=0; \
	for backend in real_standard real_rtx real_ort; do \
		$(VENV)-gpu/bin/pytest -m gpu -k $$backend tests/runtime || status=1; \
	done; \
	$(VENV)-gpu/bin/python -m benchmarks.scripts.gpu_check || status=1; \
	exit $$status

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[train,cpu]'
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@ $(VENV)/.installed-demo

$(VENV)-oldest/.installed: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -e '.[cpu,heif]' 'numpy==1.21.*' 'cuda-bindings==12.9.*' hypothesis pytest
	touch $@

# Apart from the others, because onnxruntime and onnxruntime-gpu overwrite each other.
$(VENV)-gpu/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -e '.[train,$(GPU_EXTRAS)]' hypothesis pytest
	touch $@

ptx:
	$(PYTHON) -m venv $(VENV)-ptx
	$(VENV)-ptx/bin/python -m pip install 'cuda-bindings==12.9.*' 'nvidia-cuda-nvrtc-cu12==12.0.*'
	$(VENV)-ptx/bin/python benchmarks/scripts/compile_kernel.py
