# Does the margin survive Muon?
extends = "laptop.py"
grid = {"attn_mode": ["sa", "xsa"], "optimizer": ["adamw", "muon"], "seed": [1, 2, 3]}
out_dir = "out/laptop_muon"
