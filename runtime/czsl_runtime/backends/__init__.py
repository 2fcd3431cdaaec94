"""The inference backends. Each runs a bundle's two ONNX graphs: the image encoder, then the scorer.

To add one:

1. Subclass `Backend` from `base.py` in a new file here. `onnx_cpu.py` is the shortest example, but its
   `CPU_SCORER` graph is for ONNX Runtime alone: load the bundle's `encoder` and `SCORER`. Import its
   library inside a function, with `czsl_core.errors.require`, so that the runtime still imports without it.
2. Add a `BackendSpec` for it to `_SPECS` in `registry.py`, before `onnx-cpu`. `Predictor`, `export`, `bench` and
   `doctor` read that table. `auto` takes the first that can run, and only a GPU's outputs are checked on opening.
   `optimize` picks precisions by `int8_form`: see `_FAST_PRECISIONS` in `czsl_export/search/generate.py`.
3. Add an extra that installs its library to `pyproject.toml`.
4. Name it in the help of `--backend`, in `czsl_cli/options.py` and the commands `export` and `optimize`.
5. For a GPU, give it a baseline in `benchmarks/scripts/gpu_check.py`, and a turn in the Makefile's `gpu-check`.
   To resize frames and take arrays there, set its `preprocessor`.

`czsl-export verify BUNDLE --backend NAME` then checks it against the bundle's expected outputs. A GPU backend is also
picked up by `tests/runtime/backends/test_gpu_backends.py`, so add a mock of its library to the `gpu` fixture.
"""
