# English to German captions: python -m xsagpt translation config/multi30k.py --dataset=DIR
# docs/translation.md says where to get them.
languages = ("en", "de")
dataset = "data/multi30k"
tokenizer = "bpe-4096"
out_dir = "out/multi30k"

n_layer = 4  # on each side
n_head = 4
n_embd = 128
mlp_width = 256
block_size = 64
pos_emb = "learned"  # absolute, as in the paper: RoPE would already tell near keys from far ones
dropout = 0.1
label_smoothing = 0.1

tokens_per_step = 2048
batch_size = 32
max_iters = 2400  # about ten passes
optimizer = "muon"
learning_rate = 8e-3
embedding_lr_scale = 2.0
schedule = "wsd"
warmup_iters = 50
min_lr = 0.0
eval_interval = 200
keep_checkpoints = 1
compile = False
