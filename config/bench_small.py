# What bench.py times when it is given no config file.
tokenizer = "gpt2"
n_layer = 4
n_embd = 256
n_head = 4
block_size = 256
batch_size = 8
gradient_accumulation_steps = 1
