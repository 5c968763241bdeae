"""What every case would spend its first seconds on. Nothing here may touch the card."""

import gc

import torch._inductor.compile_fx
import torch.distributed.fsdp
from triton.runtime.cache import triton_key

import tests.rehearsal.play  # noqa: F401

triton_key()  # each hashes its library's files
torch._inductor.codecache.torch_key()
gc.freeze()
