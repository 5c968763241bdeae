# Every attention, over five seeds.
extends = "laptop.py"
grid = {"attn_mode": ["sa", "xsa", "diff", "local", "diff2"], "seed": [1, 2, 3, 4, 5]}
out_dir = "out/laptop_modes"
