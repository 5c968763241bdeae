# The XSA paper's learning rates, with three seeds where it has one.
extends = "../base/1p4b.py"
grid = {"attn_mode": ["sa", "xsa"], "learning_rate": [1e-4, 2e-4, 4e-4, 6e-4], "seed": [1, 2, 3]}
out_dir = "out/paper_lr"
