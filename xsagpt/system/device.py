"""Choosing a device and a precision, and getting the most out of them."""

import ctypes
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

from xsagpt.system.console import UserError, waiting


def choose_device(wanted: str) -> torch.device:
    """auto: CUDA if there is any, else the CPU. A Mac's GPU is untested, so must be asked for."""
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1  # MPS has no collectives
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": alone and torch.mps.is_available(),
        "cpu": True,
    }
    kind = wanted.split(":")[0]
    if wanted == "auto":
        kind = "cuda" if present["cuda"] else "cpu"
    if not present.get(kind):
        usable = ", ".join(k for k in present if present[k])
        raise UserError(f"device={wanted} is not available here. Available: {usable}")
    if kind != "cuda":
        return torch.device(kind)
    number = int(wanted[5:]) if ":" in wanted and alone else int(os.environ.get("LOCAL_RANK", 0))
    if number >= torch.cuda.device_count():
        raise UserError(f"cuda:{number} is needed, but there are {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", number)


def choose_dtype(wanted: str, device: torch.device) -> torch.dtype:
    """auto: bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if wanted != "auto":
        return getattr(torch, wanted)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    with suppress(OSError):
        flags = set(Path("/proc/cpuinfo").read_text().split())
        if device.type == "cpu" and flags & {"avx512_bf16", "amx_bf16", "bf16"}:
            return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if mixed else None, enabled=mixed)


def tune(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
    if device.type == "cpu":  # numbers below 1e-38, such as faded attention weights, are slow
        torch.set_flush_denormal(True)
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Keep freed memory: glibc would unmap each large tensor and fault the next one in.
        libc, m_trim_threshold, m_mmap_max = ctypes.CDLL(None), -1, -4
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, -1)


@contextmanager
def deterministic(wanted: bool) -> Iterator[None]:
    """Inside, kernels add up in a fixed order, or raise. Enter it before the first matmul."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cudnn_attention = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)  # its backward pass has no fixed order
    torch.use_deterministic_algorithms(True)  # also stops Inductor choosing reductions by timing
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)


@contextmanager
def one_thread() -> Iterator[None]:
    """For work on tiny tensors, where threads only wait for each other, the more so on a busy
    machine. It can also decorate a function."""
    if (threads := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From the CPU to the device. A plain copy would first wait for all of a GPU's queued work."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@cache
@waiting("trying the compiler")
def can_compile(device: torch.device) -> bool:
    """Not on MPS, whose compiler is a prototype. Elsewhere, one that does not work is an error."""
    if device.type == "mps":
        return False
    try:
        torch.compile(lambda x: x.sin() + 1, dynamic=False)(torch.ones(64, device=device))
    except RuntimeError as error:
        reason = str(error).strip().split("\n")[0][:200]
        raise UserError(
            f"torch.compile does not work here ({reason}). It needs a C++ compiler and Python's "
            "headers. Install them, or give --compile=False, which is slower."
        ) from None
    return True


def capacity(device: torch.device, sharing: int = 1) -> float:
    """Bytes that one process may use, where `sharing` processes run on this machine."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return total / sharing


def peak_memory(device: torch.device) -> int:
    """Bytes: of tensors on CUDA, and of the whole process elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # its ru_maxrss starts from the parent's
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
