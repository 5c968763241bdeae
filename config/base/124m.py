# GPT-2 small's shape and length. Not one of the paper's sizes.
extends = "recipe.py"
n_layer = 12
n_embd = 768
n_head = 12
head_dim = 64
block_size = 1024
learning_rate = 6e-4
batch_size = 16
larger_batch_size = 32
