# The XSA paper's recipe, with nanoGPT's values where the paper leaves them open.
dataset = "fineweb100b"
tokenizer = "gpt2"
block_size = 2048
tokens_per_step = 524_288
max_iters = 200_000
warmup_iters = 2000
weight_decay = 0.1
beta1 = 0.9
beta2 = 0.95
grad_clip = 1.0
eval_interval = 1000
eval_tokens = 10_485_760
