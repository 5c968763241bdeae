# What is each line of the modern recipe worth where `make verdict` uses it? Nothing is downloaded.
extends = ["verdict.py", "../base/modern.py"]
tokenizer = "bytes"
learning_rate = 0.028
grid = {
    "seed": [1, 2, 3],
    "change": {
        "none": {},
        "no_qk_norm": {"qk_norm": False},
        "gpt2_init": {"init": "gpt2"},
        "no_value_residual": {"value_residual": False},
        "beta1_0.9": {"beta1": 0.9},
        "cosine": {"schedule": "cosine", "min_lr": None},
        "tied_head": {"tie_head": True, "head_lr_scale": 1.0, "embedding_lr_scale": 5.0},
        "no_bigrams": {"bigram_rows": 0},
        "one_rate": {"head_lr_scale": 1.0, "embedding_lr_scale": 1.0},
        "adamw": {"optimizer": "adamw", "learning_rate": 0.014},  # its own best rate
    },
}
out_dir = "out/modern_ablation"
