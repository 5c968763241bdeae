# The XSA paper's three sizes, with three seeds where it has one.
extends = "../base/recipe.py"
grid = {
    "attn_mode": ["sa", "xsa"],
    "size": {name: f"base/{name}" for name in ("0p7b", "1p4b", "2p7b")},
    "seed": [1, 2, 3],
}
out_dir = "out/paper_sizes"
