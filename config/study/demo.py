# What `make demo` trains.
extends = "../demo.py"
grid = {"attn_mode": ["sa", "xsa"], "seed": [1, 2, 3]}
out_dir = "out/demo"
