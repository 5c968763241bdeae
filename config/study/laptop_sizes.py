# Does the margin change with width?
extends = "laptop.py"
grid = {
    "attn_mode": ["sa", "xsa"],
    "width": {n: {"n_embd": n, "n_head": n // 32} for n in (64, 128, 256)},
    "seed": [1, 2, 3],
}
out_dir = "out/laptop_sizes"
