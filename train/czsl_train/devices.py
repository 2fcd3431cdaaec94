"""Chooses the torch device, and the precision to compute in there."""

import torch

from czsl_core.errors import CzslError, first_line


def choose_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    """Resolve the setting `device` and check that it works. `local_rank` picks the GPU if `name` does not."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{local_rank}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise CzslError(f"The device '{name}' cannot be used: {first_line(error)}. Try cpu or auto.") from error


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Choose the 16-bit type for a training step on a GPU, or None on any other device.

    bf16 is preferred where the GPU has it, since it needs no loss scaling.
    """
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def inference_dtype(device: torch.device) -> torch.dtype:
    """Choose the fastest type for a frozen network. A GPU takes fp16, which rounds eight times as finely as bf16."""
    if device.type == "cuda":
        return torch.float16
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return torch.bfloat16 if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else torch.float32


def computing_in(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """Make an autocast context, which for fp32 has no effect."""
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed)


def mixed_precision(device: torch.device) -> torch.autocast:
    """Make the autocast context for a training step, which has no effect unless the device is a GPU."""
    return computing_in(autocast_dtype(device) or torch.float32, device)
