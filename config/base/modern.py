# A strong baseline, laid over any size: python train.py config/xsa_124m.py config/base/modern.py
# docs/recipe.md says what each line is worth.

# The network
norm = "rms"
mlp = "relu2"
qk_norm = True
value_residual = True
tie_head = False
bigram_rows = 4
init = "fan_in"

# The optimiser. Its rates are those for a width of 64, and are scaled from there.
optimizer = "muon"
learning_rate = 0.016
lr_width = 64
embedding_lr_scale = 20.0
head_lr_scale = 2.0
beta1 = 0.8
weight_decay = 0.0

# The schedule
schedule = "wsd"
warmup_iters = 20
min_lr = 0.0
