# The size of the one-GPU studies: 12M parameters and 16M tokens. Give --dataset for your text.
extends = "../cpu_small.py"
n_layer = 6
n_embd = 384
n_head = 6
block_size = 512
batch_size = 32
tokens_per_step = 16_384
max_iters = 1000
warmup_iters = 100
learning_rate = 2e-3
eval_interval = 100
eval_tokens = 262_144
always_save_checkpoint = False
keep_checkpoints = 1
