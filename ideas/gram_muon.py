"""Muon's iteration, on the Gram matrix: the same update, in about half the FLOPs for an MLP's.

Each round multiplies x by a polynomial z of x x^T, which makes that z (x x^T) z. So only the small
square matrices need iterating. That amplifies rounding 200,000 times and needs float32, so a GPU,
whose matmuls are fast only in fewer bits, keeps Muon's own form.
"""

import torch
from torch import Tensor

from xsagpt.optim import NEWTON_SCHULZ, Muon


class GramMuon(Muon):
    def orthogonalise(self, matrices: Tensor) -> Tensor:
        _, rows, columns = matrices.shape
        # Another idea in the stack may have its own, which must not be passed over.
        replaced = super().orthogonalise.__code__ is not Muon.orthogonalise.__code__
        if replaced or not matrices.is_cpu or max(rows, columns) < 2 * min(rows, columns):
            return super().orthogonalise(matrices)
        x = (matrices.mT if rows > columns else matrices).float()  # (N, short, long)
        x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
        a, b, c = NEWTON_SCHULZ

        def polynomial(gram: Tensor) -> Tensor:
            z = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            z.diagonal(dim1=1, dim2=2).add_(a)
            return z

        gram = x @ x.mT
        z = product = polynomial(gram)
        for _ in range(4):
            gram = z @ gram @ z
            z = polynomial(gram)
            product = z @ product
        return (x.mT @ product.mT if rows > columns else product @ x).bfloat16()
