# The XSA paper's sinks, with three seeds where it has one.
extends = "../base/1p4b.py"
grid = {"attn_mode": ["sa", "xsa"], "n_sink": [0, 1, 4], "seed": [1, 2, 3]}
out_dir = "out/paper_sinks"
