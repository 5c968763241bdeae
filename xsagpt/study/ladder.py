"""Sizes from one rule: every measure of the shape moves from the laptop's (config/study/laptop.py)
to 1p4b's as a power of the width, and the tokens are in proportion to the parameters."""

import math
from collections.abc import Iterable

from xsagpt.system.console import SettingError

LAPTOP, LARGEST = 64, 2048  # widths
TOKENS_PER_PARAMETER = 6.25  # the laptop's, counting no embedding
MICRO_BATCH = 8192  # tokens at most


def power_of_two(value: float) -> int:
    return 2 ** round(math.log2(value))


def rung(width: int, block_size: int, tokens_per_parameter: float) -> dict[str, int]:
    if width < 32 or width % 16:
        raise SettingError(f"a width of {width} is not a multiple of 16, from 32 up")
    if block_size < 1:
        raise SettingError(f"block_size={block_size} must be positive")
    height = math.log(width / LAPTOP, LARGEST / LAPTOP)

    def between(laptop: int, largest: int) -> float:
        return laptop * (largest / laptop) ** height

    n_layer = round(between(4, 24))
    head_dim = min(width // 2, power_of_two(between(32, 128)))
    n_head = 2 * round(between(64, 3072) / head_dim / 2)  # even, since diff pairs them
    parameters = n_layer * width * (4 * n_head * head_dim + 8 * width)
    sequences = power_of_two(max(1, between(2048, 524_288) / block_size))
    steps = round(tokens_per_parameter * parameters / (sequences * block_size))
    return {
        "n_embd": width,
        "n_layer": n_layer,
        "n_head": n_head,
        "head_dim": head_dim,
        "block_size": block_size,
        "batch_size": min(sequences, power_of_two(max(1, MICRO_BATCH / block_size))),
        "tokens_per_step": sequences * block_size,
        "max_iters": steps,
        "warmup_iters": steps // 30,
        "eval_interval": max(1, math.ceil(steps / 6)),
        "lr_width": LAPTOP,  # so that one learning_rate suits every size
    }


def sizes(
    widths: Iterable[int], block_size: int, tokens_per_parameter: float = TOKENS_PER_PARAMETER
) -> dict[int, dict[str, int]]:
    """An axis for a grid."""
    return {width: rung(width, block_size, tokens_per_parameter) for width in sorted(widths)}
