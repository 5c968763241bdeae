# Does the margin survive a tuned Muon?
extends = "laptop.py"
optimizer = "muon"
grid = {
    "attn_mode": ["sa", "xsa"],
    "learning_rate": [2e-3, 4e-3, 8e-3, 16e-3, 32e-3, 64e-3],
    "seed": [1, 2, 3],
}
out_dir = "out/laptop_muon_lr"
