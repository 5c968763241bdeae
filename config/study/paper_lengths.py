# The XSA paper's lengths at constant tokens a step, with three seeds where it has one.
extends = "../base/1p4b.py"
grid = {
    "attn_mode": ["sa", "xsa"],
    "length": {
        n: {"block_size": n, "batch_size": max(1, 8192 // n), "activation_checkpointing": n > 8192}
        for n in (512, 1024, 2048, 4096, 8192, 16384)
    },
    "seed": [1, 2, 3],
}
out_dir = "out/paper_lengths"
