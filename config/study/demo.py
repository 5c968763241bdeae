# A first comparison, on the XSA paper's network and optimiser.
extends = "../demo.py"
grid = {"attn_mode": ["sa", "xsa"], "seed": [1, 2, 3]}
out_dir = "out/demo"
