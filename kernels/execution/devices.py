"""Queries the capabilities and the free memory of a device."""

import functools
import importlib.util
import os
import re
import shutil
import sysconfig
from pathlib import Path

import torch

from lzapp.kernels.execution.fallbacks import describe_error, report_fallback
from lzapp.kernels.execution.host_memory import get_free_host_bytes

CPU = torch.device("cpu")


def uses_triton(device: torch.device) -> bool:
    """Return whether tree search on `device` uses the Triton back end."""
    return device.type == "meta" or (device.type == "cuda" and _is_triton_available())


@functools.cache
def _is_triton_available() -> bool:
    """Return whether Triton can run, and report the fallback if not.

    PyTorch for Windows comes without Triton, and Triton compiles its launchers from C.
    """
    if not importlib.util.find_spec("triton"):
        reason = "Triton is not installed"
    elif not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        reason = "Triton needs a C compiler"
    elif not (header := Path(sysconfig.get_paths()["include"], "Python.h")).exists():
        reason = f"Triton needs {header}"
    else:
        return True
    report_fallback("Tree search on CUDA", "Numba on the CPU", reason)
    return False


def find_cuda_incompatibility(index: int) -> str | None:
    """Return why this PyTorch cannot run on CUDA device `index`, or None if it can.

    It creates no CUDA context, so every rank may ask about every device.
    """
    try:
        capability = torch.cuda.get_device_capability(index)
    except (RuntimeError, AssertionError) as error:
        return describe_error(error)
    architectures = torch.cuda.get_arch_list()
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))  # none under ROCm
    # PTX (compute_) runs on any later device, and machine code (sm_) within its major version.
    earlier = [
        (kind, int(major))
        for kind, major, minor in targets
        if (int(major), int(minor)) <= capability
    ]
    if not targets or any(kind == "compute" or major == capability[0] for kind, major in earlier):
        return None
    return (
        f"CUDA device {index} is sm_{capability[0]}{capability[1]}, and PyTorch "
        f"{torch.__version__} was built for {', '.join(architectures)}"
    )


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 multiplication. Emulation is very slow."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def get_free_bytes(device: torch.device) -> int:
    """Return the memory available on `device`, including PyTorch's unused cached blocks."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return get_free_host_bytes()
