# Does XSA's margin depend on the size of a head? It removes one direction from each.
# Attention is 128 channels wide in every arm.
extends = ["verdict_shifted.py", "../base/shifted.py"]
_heads = {size: {"head_dim": size, "n_head": 128 // size} for size in (16, 32, 64, 128)}
grid = {"seed": [1, 2, 3], "head_size": _heads, "attn_mode": ["sa", "xsa"]}
out_dir = "out/head_size"
