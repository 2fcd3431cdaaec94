"""Builds a serialised engine from an ONNX file, by one code path for TensorRT 10.3 to 11 and TensorRT-RTX."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from czsl_core.errors import CzslError
from czsl_core.io.files import read_checked, write_checked
from czsl_core.log import log
from czsl_core.options import EngineOptions
from czsl_runtime.backends.trt.loader import TensorRT

_PROGRESS_SECONDS = 10
# Of the GPU's memory. TensorRT's own default is all of it.
_WORKSPACE_SHARE = 0.25


def batch_profiles(max_batch: int) -> list[tuple[int, int]]:
    """List the smallest and the largest batch size of each of an engine's optimization profiles.

    Batch 1 has its own profile, so that its kernels suit exactly that shape.
    """
    return [(1, 1)] if max_batch == 1 else [(1, 1), (2, max_batch)]


def parse(trt: TensorRT, builder: Any, graph: Path) -> tuple[Any, Any]:
    """Parse an ONNX file into a strongly typed network, and return that with the parser.

    The parser owns the network's weights, and so must outlive the build.
    """
    # Strong typing takes precision from the file. The flag's value differs between versions.
    flag = getattr(trt.api.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    flags = 0 if flag is None else 1 << int(flag)
    network = builder.create_network(flags)
    parser = trt.api.OnnxParser(network, trt.logger)
    if not parser.parse_from_file(str(graph)):
        errors = "; ".join(parser.get_error(i).desc() for i in range(parser.num_errors))
        raise CzslError(f"{trt.name} {trt.api.__version__} cannot read {graph}: {errors}")
    return network, parser


def build_plan(trt: TensorRT, graph: Path, options: EngineOptions, timing_cache: Path) -> bytes:
    """Build a serialised engine, which TensorRT calls a plan, and log the progress. Ctrl-C stops the build.

    The file `timing_cache` holds kernel timings, and is read and updated. TensorRT-RTX has none.
    """
    with _deferring_ctrl_c() as interrupted:
        builder = trt.create("Builder")
        network, _parser = parse(trt, builder, graph)
        config = builder.create_builder_config()
        _configure(trt, config, options)
        _add_profiles(trt, builder, network, config, options.max_batch)
        if trt.is_rtx:
            _configure_rtx(trt, config)
        else:
            timings = _attach_timing_cache(config, timing_cache)

        monitor = _progress_monitor(trt.api, graph.name, interrupted)
        config.progress_monitor = monitor
        plan = builder.build_serialized_network(network, config)
        del monitor  # kept alive until here, since TensorRT holds no reference of its own
    if plan is None:
        raise trt.failure(f"build {graph}")
    if not trt.is_rtx:
        write_checked(timing_cache, bytes(timings.serialize()))
    return bytes(plan)


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[threading.Event]:
    """Turn Ctrl-C into a flag until the block ends. Raised in one of TensorRT's callbacks, it would be swallowed."""
    interrupted = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted
        return
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt


def _configure(trt: TensorRT, config: Any, options: EngineOptions) -> None:
    config.clear_flag(trt.api.BuilderFlag.TF32)  # an fp32 bundle must meet fp32's tolerance
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.workspace_mb is not None:
        config.set_memory_pool_limit(trt.api.MemoryPoolType.WORKSPACE, options.workspace_mb << 20)
    elif trt.gpu is not None:
        config.set_memory_pool_limit(trt.api.MemoryPoolType.WORKSPACE, int(_WORKSPACE_SHARE * trt.gpu.memory_bytes))


def _add_profiles(trt: TensorRT, builder: Any, network: Any, config: Any, max_batch: int) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    for smallest, largest in batch_profiles(max_batch):
        profile = builder.create_optimization_profile()
        for tensor in inputs:
            batch, *rest = tensor.shape
            if batch == -1:
                profile.set_shape(tensor.name, (smallest, *rest), (largest, *rest), (largest, *rest))
        if config.add_optimization_profile(profile) < 0:
            raise trt.failure(f"accept batches of {smallest} to {largest}")


def _configure_rtx(trt: TensorRT, config: Any) -> None:
    """Configure TensorRT-RTX, which times nothing while building. It compiles kernels when the engine is loaded."""
    config.set_flag(trt.api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or the engine may not be capturable
    if trt.gpu is not None:
        config.num_compute_capabilities = 1
        if not config.set_compute_capability(trt.api.ComputeCapability.CURRENT, 0):
            raise trt.failure(f"target the {trt.gpu.name}")


def _attach_timing_cache(config: Any, path: Path) -> Any:
    """Attach and return the stored timing cache, or an empty one if that is damaged or from another device."""
    for stored in (read_checked(path) or b"", b""):
        timings = config.create_timing_cache(bytes(stored))
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
    raise CzslError("TensorRT refused an empty timing cache.")


def _progress_monitor(api: Any, name: str, interrupted: threading.Event) -> Any:
    class Monitor(api.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            api.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}
            self.started = time.monotonic()
            self.reported = self.started

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            self.steps[phase] = steps

        def phase_finish(self, phase: str) -> None:
            self.steps.pop(phase, None)

        def step_complete(self, phase: str, step: int) -> bool:
            if time.monotonic() - self.reported >= _PROGRESS_SECONDS:
                self.reported = time.monotonic()
                seconds = self.reported - self.started
                steps = self.steps.get(phase, 0)
                log.info("Building %s, %.0f s: %s, %d of %d", name, seconds, phase, step + 1, steps)
            return not interrupted.is_set()

    return Monitor()
