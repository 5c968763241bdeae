extends = "recipe.py"
n_layer = 24
n_embd = 1536
n_head = 6
head_dim = 256
learning_rate = 5e-4
batch_size = 8
