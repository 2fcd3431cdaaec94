"""Files for runtimes without Python: one ONNX file, Triton and DeepStream."""
