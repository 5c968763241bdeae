# Do sinks do what XSA does?
extends = "laptop.py"
grid = {"attn_mode": ["sa", "xsa"], "n_sink": [0, 1, 4], "seed": [1, 2, 3]}
out_dir = "out/laptop_sinks"
