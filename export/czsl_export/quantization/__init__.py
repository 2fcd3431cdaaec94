"""Post-training quantization: fp16 and int8 for the image encoder's backbone, and compression of the pair matrix.

The encoder is traced in fp32, and a copy of its graph is converted in place. Only a CPU's int8 changes the heads.

- `fp16`: mixed precision. It measures activation ranges on photos, and casts what cannot overflow.
- `int8`: static quantization. Calibration finds each activation's scale and zero point, SmoothQuant moves outliers
  into the weights, QDQ nodes are inserted, and bias correction removes the mean error. That package's docstring
  gives the steps in order.
- `scorer_compression`: stores the pair matrix in fp16, in int8, or at low rank for a shortlist. It is independent of
  the encoder's precision.

Where to add a quantization rule:

- For int8: see the list in `int8/__init__.py`.
- Which operators may run in fp16: `_FP16_OPS` in `fp16.py`.
- How the pair matrix is stored: `factorised` in `scorer_compression.py`. `czsl_export.graph.scorer` and
  `czsl_runtime.scoring.pair_matrix` must both be able to read the new form.
"""
