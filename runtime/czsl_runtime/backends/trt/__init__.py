"""The backends `tensorrt` and `tensorrt-rtx`, which build, cache and run TensorRT engines.

Start at `backend.py`. It gets each graph's serialised engine from `cache.py`, which calls `builder.py` on a miss.
`engine.py` deserialises it, `cuda_graph.py` captures both engines as one CUDA graph, and `pipeline.py` feeds that with
batches. `loader.py` imports the library, and `prebuild.py` is the command `build`.
"""
