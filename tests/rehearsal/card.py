"""The mock card: its kinds, and building and loading card.c."""

import ctypes
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch

from xsagpt.system.console import UserError

HELD_BACK = 1_500_000_000  # bytes that a real card gives to CUDA's context and to NCCL
COUNTED = {  # a function of card.c -> the names of those that it counts
    "launch": r"Launch(Cooperative)?Kernel|Memset|^cublas\w*([Gg]em[mv]|[Dd]ot|LtMatmul$)",
    "wait_for_card": r"(Device|Ctx|Stream|Event)Synchronize",
}


class Card(NamedTuple):
    capability: int  # 90 is sm_90
    mebibytes: int
    shared_bytes: int  # the most shared memory that one kernel may ask for
    processors: int


CARDS = {
    "h100": Card(90, 81_079, 232_448, 132),
    "a100": Card(80, 40_326, 166_912, 108),
    "4090": Card(89, 24_000, 101_376, 128),
    "t4": Card(75, 14_900, 65_536, 40),
}


class State(ctypes.Structure):
    """`card` in card.c."""

    names = "capability bytes shared_bytes processors held_back launches waits collectives answer"
    _fields_ = tuple((name, ctypes.c_long) for name in names.split())


def insert(card: Card) -> State:
    """In a process that was started with `build`'s environment, before it first uses CUDA."""
    state = State.in_dll(ctypes.CDLL("libcuda.so.1"), "card")
    state.capability, state.processors = card.capability, card.processors
    state.bytes, state.held_back = card.mebibytes << 20, HELD_BACK
    state.shared_bytes = card.shared_bytes
    return state


def stub(name: str) -> str:
    """A function that succeeds and does nothing, but may be counted."""
    body = "return 0;"
    for counter, names in COUNTED.items():
        if re.search(names, name):
            body = f"long {counter}(void); return {counter}();"
    return f"__attribute__((weak)) long {name}() {{ {body} }}\n"


def build(folder: Path) -> dict[str, str]:
    """Returns the environment variables that put the mock in the place of NVIDIA's libraries."""
    packages = Path(torch.__file__).parent.parent
    cuda = packages / "nvidia/cu13"
    if not (cuda / "include/cuda.h").exists():
        raise UserError(f"the mock card needs torch's build for CUDA 13, and {packages} has none")
    libraries = [cuda / f"lib/lib{name}.so.13" for name in ("cudart", "cublas", "cublasLt")]
    libraries.append(packages / "nvidia/nccl/lib/libnccl.so.2")
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", *libraries], text=True)
    names = re.findall(r" ((?:__cuda|cuda|cublas|nccl)[A-Z]\w*)", symbols)
    names += re.findall(r"\bcu[A-Z]\w+", (cuda / "include/cuda.h").read_text())  # the driver's

    rest, library = folder / "rest.c", folder / "libcuda.so.1"
    rest.write_text("".join(map(stub, sorted(set(names)))))
    headers = [f"-I{cuda}/include", f"-I{packages}/triton/backends/nvidia/include"]
    sources = [Path(__file__).with_suffix(".c"), rest]
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.check_call(["gcc", *headers, *sources, *options])
    return {"LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(folder)}
