# Fine-tune GPT-2 (124M, a download of 550 MB) on your own text, and sample from it:
#   python train.py config/finetune_gpt2.py --dataset=my_text.txt
#   python sample.py out/finetune_gpt2 --start="Once upon a time"
init_from = "gpt2"
out_dir = "out/finetune_gpt2"

# 100 steps read about 400 KB of English. That is few enough passes over a file of 100 KB, and
# few enough for a laptop. To read all of a larger file, give --max_iters=250 for each MB.
max_iters = 100
block_size = 512
batch_size = 2
tokens_per_step = 1024

learning_rate = 3e-5  # low, so that a small file is not learned by heart
dropout = 0.1  # as GPT-2 was trained

eval_interval = 25
eval_tokens = 4096
always_save_checkpoint = False  # each takes 1.5 GB
keep_checkpoints = 1
compile = False  # it would take longer than it saves
