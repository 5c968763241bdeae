"""Until its callers use groups.py."""

from xsagpt.optim import Schedule
from xsagpt.training import groups


def learning_rate(step, s):
    return Schedule(s).rate(step)


def kind_of(model, s):
    kinds = groups.kinds_of(model, s)
    return {p: kinds[name] for name, p in model.named_parameters()}


def make_optimizer(model, s, chosen=None):
    kinds = groups.kinds_of(model, s)
    for name, p in model.named_parameters():
        if name in (chosen or {}) and name.startswith("transformer.h.") and p.dim() > 1:
            kinds[name] = "hidden" if chosen[name] == "muon" else "matrix"
    return groups.make_optimizer(model, s, kinds)
