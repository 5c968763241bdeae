# The size of the laptop studies: under two minutes a run on one core. Give --dataset for your text.
extends = "../cpu_small.py"
n_embd = 64
n_head = 2
tokens_per_step = 2048
max_iters = 600
learning_rate = 4e-3
eval_interval = 100
eval_tokens = 32_768
always_save_checkpoint = False
keep_checkpoints = 1
