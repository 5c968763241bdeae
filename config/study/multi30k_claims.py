# The localness paper's six claims, and XSA in an encoder, in short runs of config/multi30k.py.
extends = "../multi30k.py"
max_iters = 400
warmup_iters = 30
dropout = 0.0  # under two passes leave little to overfit

_local = {"attn_mode": "local"}
grid = {
    "arm": {
        "sa": {},
        "local": _local,
        "local_layer": _local | {"local_window": "layer"},
        "local_head": _local | {"local_window": "head"},
        "local_fixed": _local | {"local_window": "fixed"},
        "local_all_layers": _local | {"attn_layers": (0, 1, 2, 3)},
        "local_decoder": _local | {"attn_place": "decoder"},
        "local_cross": _local | {"attn_place": "cross"},
        "shaw": {"attn_mode": "shaw"},
        "shaw+local": {"attn_mode": "shaw+local"},
        "sa_one_head": {"n_head": 1},
        "local_one_head": _local | {"n_head": 1},
        "xsa": {"attn_mode": "xsa"},
    },
    "seed": [1, 2, 3],
}
out_dir = "out/multi30k_claims"
