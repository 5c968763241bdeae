# The laptop's size on Python's source, which verdict_shifted.py extends. Nothing is downloaded.
extends = "laptop.py"
dataset = "stdlib"
max_iters = 400
eval_interval = 50
eval_tokens = 8192
final_eval_tokens = 262_144
out_dir = "out/verdict"
