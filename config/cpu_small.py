# Real studies on a CPU, at minutes a run. Give your own text with --dataset.
dataset = "fineweb10b"
tokenizer = "gpt2-4k"
n_layer = 4
n_embd = 128
n_head = 4
block_size = 256
batch_size = 8
tokens_per_step = 4096
max_iters = 700
warmup_iters = 50
learning_rate = 3e-3
eval_interval = 100
eval_tokens = 65_536
out_dir = "out/cpu_small"
