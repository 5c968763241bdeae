"""Flash attention with `local`'s Gaussian, in Triton. Nothing is summed atomically, so it repeats.

q, k, v, y and their gradients are contiguous (B, T, H, D); what belongs to a query is (B, H, T).
A program takes one head's tile of M queries or of N keys. Logits are in base 2.
"""

import math

import triton
import triton.language as tl

LOG2E = tl.constexpr(math.log2(math.e))
SLOPE = tl.constexpr(math.sqrt(2 * math.log2(math.e)))  # the Gaussian is -(SLOPE (j - P) / D)^2


@triton.jit
def offsets(T: tl.int32, H: tl.constexpr, D: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of this program's head, in the two layouts."""
    head = tl.program_id(1).to(tl.int64)
    return (head // H * T * H + head % H) * D, head * T


@triton.jit
def load(x: tl.tensor, at: tl.tensor, T: tl.int32, H: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    return tl.load(x + at[:, None] * (H * D) + tl.arange(0, D), at[:, None] < T, 0.0)


@triton.jit
def store(x: tl.tensor, at: tl.tensor, value: tl.tensor, T: tl.int32, H: tl.constexpr) -> None:
    D: tl.constexpr = value.shape[1]
    tl.store(x + at[:, None] * (H * D) + tl.arange(0, D), value, at[:, None] < T)


@triton.jit
def forward(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Centre: tl.tensor,
    Width: tl.tensor,
    Y: tl.tensor,
    LogSum: tl.tensor,
    T: tl.int32,
    H: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    head, row = offsets(T, H, D)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * M  # the longest rows start first
    i = first + tl.arange(0, M)
    q = load(Q + head, i, T, H, D)
    centre = tl.load(Centre + row + i, i < T, 0.0)[:, None]
    slope = SLOPE / tl.load(Width + row + i, i < T, 1.0)[:, None]
    top = tl.full([M], float("-inf"), tl.float32)
    total, y = tl.zeros([M], tl.float32), tl.zeros([M, D], tl.float32)
    for diagonal in tl.static_range(2):  # only the tiles on the diagonal need a mask
        for start in range(first * diagonal, first + M * diagonal, N):
            j = start + tl.arange(0, N)
            k, v = load(K + head, j, T, H, D), load(V + head, j, T, H, D)
            distance = (j[None, :] - centre) * slope
            logits = tl.dot(q, k.T) * (LOG2E * D**-0.5) - distance * distance
            if diagonal:
                logits = tl.where(j[None, :] <= i[:, None], logits, float("-inf"))
            higher = tl.maximum(top, tl.max(logits, 1))
            weights, shrink = tl.exp2(logits - higher[:, None]), tl.exp2(top - higher)
            y = tl.dot(weights.to(v.dtype), v, y * shrink[:, None])
            top, total = higher, total * shrink + tl.sum(weights, 1)
    store(Y + head, i, y / total[:, None], T, H)
    tl.store(LogSum + row + i, top + tl.log2(total), i < T)


@triton.jit
def query_gradients(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Centre: tl.tensor,
    Width: tl.tensor,
    LogSum: tl.tensor,
    Mean: tl.tensor,
    DY: tl.tensor,
    Y: tl.tensor,
    DQ: tl.tensor,
    DCentre: tl.tensor,
    DWidth: tl.tensor,
    T: tl.int32,
    H: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Also fills Mean, y . dy, for `key_gradients`."""
    head, row = offsets(T, H, D)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * M
    i = first + tl.arange(0, M)
    q, dy = load(Q + head, i, T, H, D), load(DY + head, i, T, H, D)
    mean = tl.sum(load(Y + head, i, T, H, D).to(tl.float32) * dy, 1)
    tl.store(Mean + row + i, mean, i < T)
    centre = tl.load(Centre + row + i, i < T, 0.0)[:, None]
    width = tl.load(Width + row + i, i < T, 1.0)
    log_sum, slope = tl.load(LogSum + row + i, i < T, 0.0)[:, None], SLOPE / width[:, None]
    dq = tl.zeros([M, D], tl.float32)
    dcentre, dwidth = tl.zeros([M], tl.float32), tl.zeros([M], tl.float32)
    for diagonal in tl.static_range(2):
        for start in range(first * diagonal, first + M * diagonal, N):
            j = start + tl.arange(0, N)
            k, v = load(K + head, j, T, H, D), load(V + head, j, T, H, D)
            distance = (j[None, :] - centre) * slope
            weights = tl.exp2(tl.dot(q, k.T) * (LOG2E * D**-0.5) - distance * distance - log_sum)
            if diagonal:
                weights = tl.where(j[None, :] <= i[:, None], weights, 0.0)
            dlogits = weights * (tl.dot(dy, v.T) - mean[:, None])
            dq = tl.dot(dlogits.to(k.dtype), k, dq)
            dcentre += tl.sum(dlogits * distance, 1)
            dwidth += tl.sum(dlogits * distance * distance, 1)
    store(DQ + head, i, dq * D**-0.5, T, H)
    tl.store(DCentre + row + i, dcentre * (4 / SLOPE) / width, i < T)
    tl.store(DWidth + row + i, dwidth * (4 / SLOPE / SLOPE) / width, i < T)


@triton.jit
def key_gradients(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Centre: tl.tensor,
    Width: tl.tensor,
    LogSum: tl.tensor,
    Mean: tl.tensor,
    DY: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    T: tl.int32,
    H: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    """Its tiles are transposed: (N, M)."""
    head, row = offsets(T, H, D)
    first = tl.program_id(0) * N
    j = first + tl.arange(0, N)
    k, v = load(K + head, j, T, H, D), load(V + head, j, T, H, D)
    dk, dv = tl.zeros([N, D], tl.float32), tl.zeros([N, D], tl.float32)
    for below in tl.static_range(2):
        for start in range(first + N * below, T if below else first + N, M):
            i = start + tl.arange(0, M)
            q, dy = load(Q + head, i, T, H, D), load(DY + head, i, T, H, D)
            centre = tl.load(Centre + row + i, i < T, 0.0)[None, :]
            slope = SLOPE / tl.load(Width + row + i, i < T, 1.0)[None, :]
            log_sum = tl.load(LogSum + row + i, i < T, 0.0)[None, :]
            distance = (j[:, None] - centre) * slope
            weights = tl.exp2(tl.dot(k, q.T) * (LOG2E * D**-0.5) - distance * distance - log_sum)
            if not below:
                weights = tl.where(j[:, None] <= i[None, :], weights, 0.0)
            dv = tl.dot(weights.to(dy.dtype), dy, dv)
            dlogits = weights * (tl.dot(v, dy.T) - tl.load(Mean + row + i, i < T, 0.0)[None, :])
            dk = tl.dot(dlogits.to(q.dtype), q, dk)
    store(DK + head, j, dk * D**-0.5, T, H)
    store(DV + head, j, dv, T, H)
