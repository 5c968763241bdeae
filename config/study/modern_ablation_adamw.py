# The same question on prose, and from the recipe without Muon. Give --dataset for your text.
extends = ["laptop.py", "../base/modern.py"]
optimizer = "adamw"
final_eval_tokens = 262_144
grid = {
    "seed": [1, 2, 3],
    "change": {
        "none": {},
        "no_qk_norm": {"qk_norm": False},
        "no_value_residual": {"value_residual": False},
        "beta1_0.9": {"beta1": 0.9},
        "cosine": {"schedule": "cosine", "min_lr": None},
        "gpt2_init": {"init": "gpt2"},
        "tied_head": {"tie_head": True, "head_lr_scale": 1.0, "embedding_lr_scale": 5.0},
        "no_bigrams": {"bigram_rows": 0},
        "one_rate": {"head_lr_scale": 1.0, "embedding_lr_scale": 1.0},
        "add_muon": {"optimizer": "muon"},
        "muon_no_qk_norm": {"optimizer": "muon", "qk_norm": False},
        "muon_gpt2_init": {"optimizer": "muon", "init": "gpt2"},
        "add_rms_relu2": {"norm": "rms", "mlp": "relu2"},
    },
}
out_dir = "out/modern_ablation_adamw"
