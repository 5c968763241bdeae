# Every attention, and two stacks, on the modern recipe, each at its own best rate.
extends = ["leaderboard_paper.py", "../base/modern.py"]
_modes = ["sa", "xsa", "diff", "diff2", "local", "gate", "sink_logit", "forget", "shaw"]
grid = {"attn_mode": [*_modes, "xsa+gate", "xsa+sink_logit"], "seed": [1, 2, 3, 4, 5]}
tune = {"learning_rate": [0.005, 0.01, 0.02]}
out_dir = "out/leaderboard"
