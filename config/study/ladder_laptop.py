# Does the margin change with size? Three sizes, each tuned, of which the largest is the
# leaderboard's. Give --dataset for your text.
from xsagpt.study.ladder import sizes

extends = "leaderboard.py"

_sizes = sizes([32, 48, 64], block_size=256)
for _size in _sizes.values():  # the leaderboard's four heads, and its share of warm-up
    _size["head_dim"] = _size["n_head"] * _size["head_dim"] // 4
    _size["n_head"] = 4
    _size["warmup_iters"] = _size["max_iters"] // 12

grid = {"seed": [1, 2, 3, 4, 5], "width": _sizes, "attn_mode": ["sa", "xsa", "diff"]}
out_dir = "out/ladder_laptop"
