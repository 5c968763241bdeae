# What takes XSA's margin away? From the paper's recipe to the modern one, an ingredient at a time.
# The last ingredient is Muon, and leaderboard.py has that recipe.
extends = "laptop.py"
eval_interval = 200
final_eval_tokens = 262_144

_added = {
    "paper": {},
    "qk_norm": {"qk_norm": True},
    "untied_head": {"tie_head": False},
    "fan_in": {"init": "fan_in"},
    "rates": {
        "learning_rate": 0.01,
        "lr_width": 64,
        "embedding_lr_scale": 25.0,
        "head_lr_scale": 5.0,
        "weight_decay": 0.005,
        "beta1": 0.8,
        "schedule": "wsd",
        "min_lr": 0.0,
    },
    "value_residual": {"value_residual": True},
    "bigrams": {"bigram_rows": 4},
}
_recipes, _so_far = {}, {}
for _name, _settings in _added.items():
    _recipes[_name] = _so_far = _so_far | _settings

grid = {"seed": [1, 2, 3], "recipe": _recipes, "attn_mode": ["sa", "xsa"]}
out_dir = "out/ingredients"
