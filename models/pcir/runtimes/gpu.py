"""Asks NVIDIA's driver for the GPU, which takes no torch and tells why when there is none."""

import ctypes

from pcir.errors import PcirError

_NO_DEVICE = 100
_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


def find_gpu() -> str:
    """The name and compute capability of the first GPU that CUDA_VISIBLE_DEVICES leaves."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise PcirError(
            "There is no NVIDIA driver (libcuda.so.1). Install one, or start the container with "
            "--gpus all."
        ) from None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    _check(driver.cuInit(0))
    _check(driver.cuDeviceGet(ctypes.byref(device), 0))
    _check(driver.cuDeviceGetName(name, len(name), device))
    major, minor = ctypes.c_int(), ctypes.c_int()
    for value, attribute in zip((major, minor), _CAPABILITY, strict=True):
        _check(driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device))
    return f"{name.value.decode()} (compute capability {major.value}.{minor.value})"


def _check(status: int) -> None:
    if status:
        fault = "finds no GPU" if status == _NO_DEVICE else f"fails with CUDA error {status}"
        raise PcirError(f"The NVIDIA driver {fault}. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
