# A minute a run on one core. Python's standard library as bytes, so nothing is downloaded.
dataset = "stdlib"
tokenizer = "bytes"
attn_mode = "xsa"
n_layer = 3
n_embd = 128
n_head = 4
block_size = 128
batch_size = 8
tokens_per_step = 1024
max_iters = 500
warmup_iters = 50
learning_rate = 3e-3
eval_interval = 100
eval_tokens = 16_384
log_interval = 50
out_dir = "out/first"
