# What is each line of the modern recipe worth? Each arm takes one out.
extends = ["laptop.py", "../base/modern.py"]
norm = "rms"  # these two are tried with the others, and do not earn a place in the recipe
mlp = "relu2"
grid = {
    "without": {
        "nothing": {},
        "rms": {"norm": "layer"},
        "relu2": {"mlp": "gelu"},
        "qk_norm": {"qk_norm": False},
        "beta1": {"beta1": 0.9},
        "value_residual": {"value_residual": False},
        "wsd": {"schedule": "cosine", "min_lr": None},
        "bigrams": {"bigram_rows": 0},
        "init": {"init": "gpt2"},
        "muon": {"optimizer": "adamw"},
        "untied_head": {"tie_head": True, "head_lr_scale": 1.0, "embedding_lr_scale": 5.0},
        "group_rates": {"head_lr_scale": 1.0, "embedding_lr_scale": 1.0},
    },
    "seed": [1],
}
out_dir = "out/modern_ablation"
