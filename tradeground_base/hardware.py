"""Select the torch device, dtype and thread count."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tradeground_base.errors import UserError


def select_device(name: str = "auto") -> torch.device:
    default_device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if name == "auto":
        return default_device
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"Unknown device {name!r}. Use auto, cpu, cuda, cuda:N or mps.") from None
    is_available = device.type == default_device.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not is_available:
        raise UserError(f"The device {name!r} is not available on this machine.")
    return device


def select_dtype(device: torch.device, name: str = "auto") -> torch.dtype:
    """Resolve `auto` to bfloat16 only with hardware support, because emulation is many times slower than float32."""
    if name != "auto":
        return {"bfloat16": torch.bfloat16, "float32": torch.float32}[name]
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16"))


@contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
