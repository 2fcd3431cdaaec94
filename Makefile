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

# At every floor of pyproject.toml: the runtime as JetPack 6 has it, with Python 3.10 and no torch, and then training.
test-oldest: $(VENV)-oldest/.installed $(VENV)-oldest-train/.installed
	$(VENV)-oldest/bin/pytest tests/core tests/runtime
	$(VENV)-oldest/bin/czsl-export predict --help > /dev/null
	OMP_NUM_THREADS=1 $(VENV)-oldest-train/bin/pytest tests/export/test_every_method.py -k 'hpl or tutorial'

# Every step runs even if one fails. Each TensorRT gets a process of its own.
gpu-check: $(VENV)-gpu/.installed
	status=0; \
	for backend in real_cuda real_standard real_rtx real_ort; do \
		$(VENV)-gpu/bin/pytest -m gpu -k $$backend tests/runtime || status=1; \
	done; \
	$(VENV)-gpu/bin/pytest -m gpu tests/train || status=1; \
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
	$(PYTHON) benchmarks/scripts/floors.py base cpu heif serve gpu gpu-cu12 tensorrt tensorrt-cu12 tensorrt-rtx-cu12 > $(@D)/floors.txt
	$(@D)/bin/python -m pip install -c $(@D)/floors.txt -e '.[cpu,heif,serve]' cuda-bindings hypothesis opencv-python-headless pytest
	touch $@

# Apart, because these libraries need a later numpy than the runtime does.
$(VENV)-oldest-train/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(PYTHON) benchmarks/scripts/floors.py train compare dev tensorrt-rtx > $(@D)/floors.txt
	$(@D)/bin/python -m pip install -c $(@D)/floors.txt -e '.[dev]'
	touch $@

# Apart from the others, because onnxruntime and onnxruntime-gpu overwrite each other.
$(VENV)-gpu/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -e '.[train,$(GPU_EXTRAS)]' hypothesis opencv-python-headless pytest
	touch $@

ptx:
	$(PYTHON) -m venv $(VENV)-ptx
	$(VENV)-ptx/bin/python -m pip install 'cuda-bindings==12.9.*' 'nvidia-cuda-nvrtc-cu12==12.0.*'
	$(VENV)-ptx/bin/python benchmarks/scripts/compile_kernel.py
