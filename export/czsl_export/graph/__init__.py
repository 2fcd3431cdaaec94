"""Builds and edits the ONNX graphs of the encoder and the scorer."""
