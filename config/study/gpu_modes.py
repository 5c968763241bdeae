# Every attention, over three seeds.
extends = "gpu.py"
grid = {"attn_mode": ["sa", "xsa", "diff", "local", "diff2"], "seed": [1, 2, 3]}
out_dir = "out/gpu_modes"
