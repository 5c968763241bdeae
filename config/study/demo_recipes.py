# What `make demo` trains: a modern recipe against the XSA paper's, on Python's own source.
# Under a minute a run on one core. Nothing is downloaded, and no compiler is needed.
dataset = "stdlib"
tokenizer = "python-1k"
n_layer = 2
n_embd = 64
n_head = 2
block_size = 64
batch_size = 16
tokens_per_step = 1024
max_iters = 1000
warmup_iters = 40
learning_rate = 8e-3  # tuned for the paper's recipe; modern.py has its own
eval_interval = 100
eval_tokens = 8192
final_eval_tokens = 32_768
keep_checkpoints = 1
compile = False  # runs this short would spend most of the gain on compiling
# Not shifted.py: so small a model that can copy gets stuck in loops when it is sampled.
grid = {"recipe": {"paper": {}, "modern": "base/modern.py"}, "seed": [1, 2, 3]}
out_dir = "out/demo_recipes"
