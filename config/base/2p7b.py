extends = "recipe.py"
n_layer = 32
n_embd = 2560
n_head = 24
head_dim = 128
learning_rate = 3e-4
batch_size = 2
parallel = "fsdp"
