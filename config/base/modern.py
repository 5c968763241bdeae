# A strong baseline, laid over any size: python train.py config/xsa_124m.py config/base/modern.py
# docs/variants.md explains it.

# The network
qk_norm = True
value_residual = True
tie_head = False
bigram_rows = 4
init = "fan_in"

# The optimiser. The rates are those for a width of 64, and are scaled from there.
optimizer = "muon"
learning_rate = 0.01
lr_width = 64
embedding_lr_scale = 25.0
head_lr_scale = 5.0
beta1 = 0.8
weight_decay = 0.005  # times the rate, about the same shrinkage a step as in the paper's recipe

# The schedule. The size keeps its own warm-up.
schedule = "wsd"
min_lr = 0.0
