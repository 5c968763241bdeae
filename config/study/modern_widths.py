# Does the modern recipe's best learning rate stay put as the network widens?
extends = ["laptop.py", "../base/modern.py"]
max_iters = 200
warmup_iters = 20
grid = {
    "learning_rate": [0.004, 0.01, 0.025],
    "width": {n: {"n_embd": n, "n_head": n // 32} for n in (64, 128, 256)},
    "seed": [1],
}
out_dir = "out/modern_widths"
