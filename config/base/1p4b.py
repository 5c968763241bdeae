extends = "recipe.py"
n_layer = 24
n_embd = 2048
n_head = 24
head_dim = 128
learning_rate = 4e-4
batch_size = 4
larger_batch_size = 8
