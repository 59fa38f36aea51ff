"""The device that a run trains on, and its floating-point precision."""

import torch

from pcir.errors import InputError


def choose_device(name: str) -> torch.device:
    """Resolve `--device`, refusing a GPU that is not there."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device is {name}, but torch finds {torch.cuda.device_count()} CUDA devices. "
            "Use --device cpu."
        )
    return device


def choose_precision(name: str, device: torch.device) -> str:
    """Resolve `--precision`. `auto` is bf16 wherever the hardware computes in it."""
    if device.type == "cpu":
        if name == "fp16":
            raise InputError("--precision fp16 needs a CUDA device. Use bf16 or fp32.")
        has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
        return ("bf16" if has_bf16 else "fp32") if name == "auto" else name
    has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if name == "bf16" and not has_bf16:
        raise InputError(f"{torch.cuda.get_device_name(device)} has no bf16. Use --precision fp16.")
    return ("bf16" if has_bf16 else "fp16") if name == "auto" else name
