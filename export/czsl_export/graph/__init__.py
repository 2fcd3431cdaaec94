"""Builds and edits the ONNX graphs of a bundle.

- `encoder`: the image encoder and heads, exported by `trace` and simplified by `passes`.
- `convolutions`: a ViT's linear layers in the form that a CPU runs fastest in fp32.
- `scorer`: from queries to the top k pairs, written node by node with `builder`.
- `resizer`: the nodes with which a single file takes a camera's frames.
- `single_file`: all merged into one model, for servers that do not use the runtime.
- `ir_utils` and `activations`: finding layers and capturing activations, which the passes and quantization build on.
"""
