# The papers' four attentions on the XSA paper's recipe, each at its own best rate.
extends = "laptop.py"
n_head = 4  # so that diff has two pairs
final_eval_tokens = 262_144
grid = {"attn_mode": ["sa", "xsa", "diff", "local"], "seed": [1, 2, 3, 4, 5]}
tune = {"learning_rate": [0.002, 0.004, 0.008, 0.016]}
out_dir = "out/leaderboard_paper"
