# Transformer-base on WMT14 English to German, as in the localness paper. NOT RUN: its rates are
# the usual ones for this size, and are untuned. The blocks are model.py's, with their norms first.
languages = ("en", "de")
dataset = "wmt/wmt14:de-en"
tokenizer = "bpe-32000"
out_dir = "out/wmt14_base"

n_layer = 6  # on each side
n_head = 8
n_embd = 512
block_size = 256
pos_emb = "learned"
dropout = 0.1
label_smoothing = 0.1

tokens_per_step = 32_768
batch_size = 16  # a micro-batch has up to batch_size x block_size tokens on a side
max_iters = 100_000
learning_rate = 7e-4
warmup_iters = 4000
beta2 = 0.98
weight_decay = 0.0
compile = False
