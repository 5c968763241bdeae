# Does the margin survive four times the training?
extends = "laptop.py"
max_iters = 2400
grid = {"attn_mode": ["sa", "xsa"], "seed": [1, 2, 3]}
out_dir = "out/laptop_long"
