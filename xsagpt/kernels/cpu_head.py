"""The head of cpu_source.py, for small models: there the logits cost more to move than to make."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from xsagpt.kernels.cpu import BLOCK, has_wide_vectors, library
from xsagpt.kernels.cpu_source import HEAD
from xsagpt.net.loss import Gradients, Head

LARGEST = 2**20  # numbers in the head. Each block reads them all, and each thread has a gradient
WIDEST = 64  # at 128 channels, PyTorch's matmuls are as fast


class CPUHead(Head):
    def by_hand(
        self, weight: Tensor, vocab: int, x: Tensor, targets: Tensor, rows: int
    ) -> tuple[Tensor, Tensor, Gradients]:
        (N, C), padded = x.shape, len(weight)
        fits = C <= WIDEST and weight.numel() <= LARGEST and not (C % 16 or padded % 64)
        usable = x.dtype == weight.dtype == torch.float32 and has_wide_vectors()
        if not (fits and usable):
            return super().by_hand(weight, vocab, x, targets, rows)
        if (last := int(targets.max())) >= vocab:
            raise IndexError(f"target {last} is past the vocabulary of {vocab}")
        more = -N % BLOCK
        x, targets = F.pad(x, (0, 0, 0, more)), F.pad(targets.int(), (0, more), value=-1)
        parts = min(torch.get_num_threads(), len(x) // BLOCK)
        losses, dx, dw = x.new_empty(len(x)), x.new_zeros(x.shape), x.new_zeros(parts, padded, C)
        tensors = [t.contiguous() for t in (x, weight, targets, losses, dx, dw)]
        pointers = (ctypes.c_void_p(t.data_ptr()) for t in tensors)
        library(HEAD, C=C).head(len(x), vocab, padded, parts, *pointers)
        return losses.sum(), dx[:N], {weight: dw.sum(0)}
