# Does the margin grow with length, at constant tokens a step?
extends = "laptop.py"
grid = {
    "attn_mode": ["sa", "xsa"],
    "length": {n: {"block_size": n, "batch_size": 2048 // n} for n in (64, 256, 512)},
    "seed": [1, 2, 3],
}
out_dir = "out/laptop_lengths"
