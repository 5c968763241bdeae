"""Score functions that only add a term of the query and a term of the key, as forget's and ALiBi's.

The softmax ignores the query's term. Our kernel for short sequences takes the key's as it is. For
PyTorch's, it becomes one more channel of the keys, against a 1 in the queries.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from xsagpt.kernels import cpu
from xsagpt.net import ops
from xsagpt.net.numerics import wide
from xsagpt.net.rules import Rules, Score

aten = torch.ops.aten
CHANGED = "the score function is no longer of the kind that it began as: give --compile=False"


def can_fold(rules: Rules, q: Tensor) -> bool:
    """Judged by the operations that the score function makes, so it holds for any weights."""
    score = rules.score
    if score is None or rules.weigh or rules.kept_share or rules.mask.rules or q.size(2) < 2:
        return False
    first, last_two = q.new_zeros(1, 1, 1, 1, dtype=torch.long), torch.arange(2) + q.size(2) - 2
    arguments = q.new_zeros(1, 1, 2, 2), first, first.clone(), last_two[:, None].clone(), last_two
    try:
        with torch.no_grad():
            graph = make_fx(lambda *given: score(*given))(*arguments).graph
    except Exception:  # the user's code, which may raise anything
        return False
    logit, _, _, i, j = graph.find_nodes(op="placeholder")
    reads: dict[Node, set[Node]] = {}  # which of these three a node depends on
    for node in graph.nodes:
        reads[node] = ({node} & {logit, i, j}).union(*(reads[n] for n in node.all_input_nodes))
        operation = getattr(node.target, "tags", ())
        if torch.Tag.nondeterministic_seeded in operation or is_in_place(node):
            return False

    def logit_factor(node: object) -> float:
        """If `node` is c x logit + f(i) + g(j), then c. Otherwise NaN."""
        if not isinstance(node, Node) or reads[node] <= {i} or reads[node] <= {j}:
            return 0.0
        if node is logit:
            return 1.0
        if node.target in (aten.add.Tensor, aten.sub.Tensor) and not node.kwargs:
            sign = 1 if node.target is aten.add.Tensor else -1
            return logit_factor(node.args[0]) + sign * logit_factor(node.args[1])
        varying = [n for n in node.args if isinstance(n, Node) and reads[n]]
        is_scaling = node.target in (aten.mul.Tensor, aten.neg.default) and len(varying) == 1
        return 0.0 if is_scaling and logit_factor(varying[0]) == 0 else math.nan

    return logit_factor(graph.output_node().args[0]) == 1


def is_in_place(node: Node) -> bool:
    return getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def key_terms(score: Score, k: Tensor) -> Tensor:
    """(B, H, 1, S), by the query in the middle, which keeps them smallest. The last query then
    confirms them, in case an idea changes its score function as training goes on."""
    B, H, S, _ = k.shape
    b, h, j = (torch.arange(n, device=k.device) for n in (B, H, S))
    b, h = b[:, None, None, None], h[:, None, None]
    terms = score(k.new_zeros(B, H, 1, S), b, h, j[S // 2, None, None], j).to(k.dtype)
    with torch.no_grad():
        logits = torch.linspace(-8, 8, S, device=k.device, dtype=k.dtype).expand_as(terms)
        rest = score(logits, b, h, j[-1, None, None], j) - logits - terms
        differs = (rest - rest[..., -1:]).abs() > 1e-2 + 1e-5 * terms.abs().amax()
        torch._assert_async(~differs.any(), CHANGED)
    return terms


def folded(
    q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float, own_kernel: bool = False
) -> Tensor:
    """A back end for a layer whose score function `can_fold`. It takes no cache."""
    if rules.score is None or rules.weigh or rules.kept_share or q.shape != k.shape:
        return ops.attention(q, k, v, rules, p)
    (B, H, T, D), (q, k, v) = q.shape, map(wide, (q, k, v))
    with torch.autocast(q.device.type, enabled=False):
        if own_kernel and cpu.suits(q, k, v, rules, p):
            return cpu.with_bias(q, k, v, rules, key_terms(rules.score, k)[:, :, 0])
        rescale = math.sqrt(D + 1)  # the kernel divides by the root of its own width
        q = torch.cat([q * (rescale / math.sqrt(D)), q.new_full((B, H, T, 1), rescale)], dim=3)
        k = torch.cat([k, key_terms(rules.score, k).mT], dim=3)
        ys = [
            ops.attention(q, k, F.pad(part, (0, 1)), Rules(rules.mask), p)[..., :-1]
            for part in v.split(D, dim=3)
        ]
    return torch.cat(ys, dim=3) if len(ys) > 1 else ys[0]


folded_in_our_kernel = partial(folded, own_kernel=True)
