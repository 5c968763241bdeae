# Does the margin survive a tuned baseline, at 26 times the laptop's size?
extends = "gpu.py"
grid = {"attn_mode": ["sa", "xsa"], "learning_rate": [1e-3, 2e-3, 4e-3], "seed": [1, 2, 3]}
out_dir = "out/gpu_lr"
