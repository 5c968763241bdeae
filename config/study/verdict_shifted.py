# A size for small studies, with heads as wide as a large model's. verdict_size.py extends it.
extends = "verdict.py"
dataset = "stdlib-prose"
tokenizer = "python-1k"  # few tokens, so that each is seen often enough to learn to copy it
head_dim = 64  # as in large models
warmup_iters = 20
eval_interval = 100
final_eval_tokens = 65_536
split_repeats = True
