# What `make demo` trains: six of the runs of `make verdict MODE=xsa`, those on Python's source.
extends = ["verdict_shifted.py", "../base/shifted.py"]
dataset = "stdlib"
grid = {"attn_mode": ["sa", "xsa"], "seed": [2, 4, 6]}
out_dir = "out/demo_shifted"
