"""`local`'s Triton kernel against float64. With TRITON_INTERPRET=1 it runs on a CPU."""

import sys

import torch

TOLERANCE = {torch.float16: 0.003, torch.bfloat16: 0.02}  # relative


def dense(q, k, v, centre, width):
    j = torch.arange(q.size(2))
    logits = q @ k.mT / q.size(3) ** 0.5 - 2 * ((j - centre[..., None]) / width[..., None]) ** 2
    return logits.masked_fill(j > j[:, None], -torch.inf).softmax(-1) @ v


def draw(head_dim, length, dtype):
    """q, k, v, centre, width, and the gradient of the output."""
    j = torch.arange(length)
    q, k, v, dy = torch.randn(4, 2, 2, length, head_dim).to(dtype)
    return [q, k, v, torch.rand(2, 2, length) * j, torch.rand(2, 2, length) * (j + 1) + 1, dy]


def results(attend, tensors, to):
    """The output and five gradients, on the device or in the dtype `to`."""
    *inputs, dy = (t.to(to, copy=True).requires_grad_() for t in tensors)
    y = attend(*inputs)
    return y, *torch.autograd.grad(y, inputs, dy)


def errors(ours, tensors):
    exact = results(dense, tensors, torch.float64)
    return [((a.cpu() - b).norm() / b.norm()).item() for a, b in zip(ours, exact, strict=True)]


def main():
    from xsagpt.kernels.gaussian_op import gaussian_attention

    torch.manual_seed(0)
    found = []
    for head_dim, length in [(16, 3), (64, 129), (128, 200), (256, 140)]:  # each row of TILES
        tensors = draw(head_dim, length, torch.float16)  # the interpreter has no bfloat16
        found += errors(results(gaussian_attention, tensors, "cpu"), tensors)
    worst = torch.tensor(found).max().item()  # unlike Python's max, it keeps a NaN
    print(f"local's kernel, interpreted, differs from float64 by {worst:.1e} at most")
    return 0 if worst < TOLERANCE[torch.float16] else 1


if __name__ == "__main__":
    sys.exit(main())
