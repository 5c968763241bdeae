# The strong recipe, with what the ledger kept and what pays for its time. Lay it over any size:
# python train.py config/xsa_124m.py config/base/fast.py. docs/performance.md has the evidence.
extends = "shifted.py"
idea = "value_embeddings+gram_muon"
mlp = "relu2"
learning_rate = 0.02  # 0.014 and 0.028 do about as well
