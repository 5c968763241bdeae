"""What the tests of the measurements share."""

import gzip
import json
from pathlib import Path

import torch.nn.functional as F

from tests import reference
from xsagpt.model import Attention


def read(path):
    return json.loads(Path(path).read_text())


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in rows).encode()))


def first_layer(model, idx):
    """What the reference's formulas get in layer 0."""
    layers, weights = [], model.state_dict()
    reference.logits(model.config, weights, idx[0], layers)
    return layers[0]


class OwnWeights(Attention):
    def attend(self, q, k, v, inputs):
        return F.scaled_dot_product_attention(9 * q, k, v, is_causal=True)
