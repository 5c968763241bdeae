# What `make demo` trains: Python's standard library as bytes, so nothing is downloaded.
dataset = "stdlib"
tokenizer = "bytes"
attn_mode = "xsa"
n_layer = 3
n_embd = 128
n_head = 4
block_size = 128
batch_size = 8
tokens_per_step = 2048
max_iters = 900
warmup_iters = 50
learning_rate = 4e-3
eval_interval = 150
eval_tokens = 32_768
log_interval = 50
out_dir = "out/demo"
