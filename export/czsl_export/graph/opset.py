"""The versions of ONNX that graphs are written in."""

# At opset 19, ONNX Runtime before 1.27 has no CUDA kernel for Equal, and 1.23 none for AveragePool or Pad.
OPSET = 18
# QuantizeLinear takes fp16 from this opset on. It changes no other operator that is used here.
FP16_QUANTIZATION_OPSET = 19
IR_VERSION = 9
