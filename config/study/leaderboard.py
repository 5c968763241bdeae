# Every attention, and two stacks, on the modern recipe, each at its own best rate.
extends = ["leaderboard_paper.py", "../base/modern.py"]
_modes = ["sa", "xsa", "diff", "diff2", "local", "gate", "sink_logit", "forget", "shaw"]
grid = {"seed": [1, 2, 3, 4, 5], "attn_mode": [*_modes, "xsa+gate", "xsa+sink_logit"]}
tune = {"learning_rate": [0.007, 0.014, 0.028]}
tune_seeds = [1_000_001]  # on this recipe, seeds differ little
out_dir = "out/leaderboard"
