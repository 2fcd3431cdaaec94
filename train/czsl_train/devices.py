"""Where torch computes, and in what precision."""

import torch

from czsl_core.errors import CzslError, first_line


def choose_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{local_rank}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise CzslError(f"The device '{name}' cannot be used: {first_line(error)}. Try cpu or auto.") from error


def half_type(device: torch.device) -> torch.dtype | None:
    """bf16 where the GPU has it, since it needs no loss scaling."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def mixed_precision(device: torch.device) -> torch.autocast:
    dtype = half_type(device)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)
