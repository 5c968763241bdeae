# The size of `make verdict`, over which a recipe is laid. Nothing is downloaded.
extends = "verdict_shifted.py"
n_embd = 32  # so that a short run reads nine tokens for each parameter
head_dim = 32
block_size = 128  # copying, which is the noisiest part of the loss, is then a smaller part
batch_size = 16
max_iters = 300
